"""Guarded tasks that beat sends every second."""

import logging

from celery import Celery

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("periodic")
app.conf.timezone = "Asia/Kolkata"
app.conf.worker_log_format = app.conf.worker_task_log_format = "<%(onceproof_key)s> %(message)s"
once = Onceproof(app)
ledger = Ledger()


@once.task(name="tick")
def tick():
    operation = current_operation()
    if operation.attempt == 1:
        raise NotApplied("the slot must outlast a retry", countdown=0)
    logging.getLogger("elsewhere").info("ticking")
    ledger.record("tick", slot=operation.slot.isoformat(), key=operation.key)


@once.task(name="report", key="report:{region}:{slot:%H%M%S}")
def report(region, slot):
    ledger.record("report", key=current_operation().key, agrees=slot == current_operation().slot)


@once.task(name="stuck", key="stuck:{region}")
def stuck(region):
    ledger.record("stuck")


@once.task(name="by_hand")
def by_hand():
    return current_operation().slot


app.conf.beat_schedule = {
    "ticks": {"task": "tick", "schedule": 1},
    "reports": {"task": "report", "schedule": 1, "args": ["eu"]},
    "stuck": {"task": "stuck", "schedule": 1, "args": ["eu"]},
}
