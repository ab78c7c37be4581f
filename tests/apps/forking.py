"""An app whose sweeper nearly always holds a lock, while the pool forks child after child."""

import threading
import time

from celery import Celery, signals

from onceproof import Onceproof
from onceproof.jobs.base.sweeper import Chore
from onceproof.models.postgres.statement import Statement
from support.ledger import Ledger

app = Celery("forking")
once = Onceproof(app)
ledger = Ledger()
lock = threading.Lock()


def connections():
    runtime = once._runtime
    [(postgres,)] = runtime.database.run(Statement("SELECT pg_backend_pid()"))
    return {"postgres": postgres, "redis": runtime.leases._ask("CLIENT ID")}


def hold_the_lock():
    with lock:
        ledger.record("parent", **connections())
        time.sleep(0.1)
    return True


@signals.worker_init.connect
def add_chore(**_):
    usual = once._runtime.chores
    once._runtime.chores = lambda worker: [*usual(worker), Chore("lock", 1, hold_the_lock)]


@signals.worker_ready.connect
def replace_children_promptly(sender, **_):
    sender.hub.call_repeatedly(0.1, sender.pool.maintain_pool)


@once.task(name="inspect_child")
def inspect_child():
    ledger.record("child", lock_is_free=not lock.locked(), **connections())
