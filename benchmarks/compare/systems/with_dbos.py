import functools
import threading

import sqlalchemy
from dbos import DBOS, DBOSClient

from . import DATABASE_URL, PAUSE, SETTINGS, effect, wait_until

SLOTS = SETTINGS.get("slots", 64)
STEPS = SETTINGS.get("steps")
OPTIONS = {"queue_name": "jobs", "workflow_name": "steps" if STEPS else "job", "app_version": "1"}
# Its manual puts effects in steps. A job with one effect can do without, and saves a checkpoint.
apply_effect = DBOS.step()(effect) if PAUSE or STEPS or SETTINGS.get("step") else effect


@DBOS.workflow(name="job")
def job(number):
    apply_effect(number)


@DBOS.workflow(name="steps")
def in_steps(number):
    for step in range(STEPS):
        apply_effect(f"{number}.{step}")


@DBOS.workflow(name="waiter")
def waiter(number):
    if DBOS.recv("go", timeout_seconds=3600):
        effect(number)


def _launch(name):
    config = {
        "name": "bench",
        "system_database_url": DATABASE_URL,
        "application_version": "1",
        "executor_id": name,
        "log_level": "WARNING",
    }
    DBOS(config=config)
    DBOS.launch()


@functools.cache
def _client():
    return DBOSClient(system_database_url=DATABASE_URL)


@functools.cache
def _engine():
    return sqlalchemy.create_engine(DATABASE_URL.replace("://", "+psycopg://", 1))


def prepare():
    if not sqlalchemy.inspect(_engine()).has_schema("dbos"):
        _launch("set-up")
        poll = SETTINGS.get("poll", 0.01)
        DBOS.register_queue("jobs", worker_concurrency=SLOTS, polling_interval_sec=poll)
        DBOS.destroy()


def enqueue(number):
    _client().enqueue({**OPTIONS, "workflow_id": f"job:{number}"}, number)


def enqueue_many(numbers):
    with _engine().begin() as connection:
        for number in numbers:
            options = {**OPTIONS, "workflow_id": f"job:{number}"}
            _client().enqueue_in_transaction(connection, options, number)


def start_waiters(numbers):
    keys = [f"waiter:{number}" for number in numbers]
    for key, number in zip(keys, numbers, strict=True):
        _client().enqueue({**OPTIONS, "workflow_name": "waiter", "workflow_id": key}, number)
    # `recv` records its time-out just before it waits.
    waiting = "SELECT count(*) = %s FROM dbos.operation_outputs WHERE workflow_uuid = ANY(%s)"
    wait_until(waiting, len(keys), keys)


def signal(number):
    _client().send(f"waiter:{number}", True, "go")


def work(name):
    _launch(name)
    threading.Event().wait()
