"""Tasks in packs, in an app that runs no code of its own between two bodies."""

import os
import signal
import threading

import psycopg
from celery import Celery

from onceproof import Onceproof, current_operation
from support.ledger import Ledger

app = Celery("unwatched")
app.conf.task_default_queue = "unwatched"
once = Onceproof(app)
ledger = Ledger()


def work(task, name, script="ok"):
    key = current_operation().key
    if script == "wait":
        ledger.checkpoint(key)
    ledger.record(key, retries=task.request.retries)
    if script == "die" and not task.request.retries:
        os.kill(os.getpid(), signal.SIGKILL)
    if script == "hold up the receipt":
        _lock_until_released(key)
    return name


def _lock_until_released(key):
    connection = psycopg.connect(os.environ["ONCEPROOF_DATABASE_URL"])
    connection.execute(
        f'SELECT FROM "{once._runtime.database.schema}".operations WHERE key = %s FOR UPDATE', [key]
    )
    threading.Thread(target=lambda: (ledger.checkpoint(key), connection.close())).start()


def define(name, **options):
    return once.task(name=name, key=f"{name}:{{name}}", bind=True, batch=20, **options)(work)


mail = define("mail")
upsert = define("upsert", effect="idempotent", ignore_result=True)
