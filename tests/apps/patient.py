"""A workflow that waits for hours, in each of the ways that there are."""

from datetime import timedelta

from celery import Celery

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

LONG = timedelta(hours=3)

app = Celery("patient")
once = Onceproof(app)
ledger = Ledger()


def effect(step, _result=None):
    ledger.record(step.key)


def closed_at_first(step):
    if step.attempt == 1:
        raise NotApplied("closed")


@once.task(key="{way}", effect="steps")
def order(way):
    operation, paid = current_operation(), None
    operation.step("reserve", effect, undo=effect)
    if way == "sleep":
        operation.sleep("cooling off", LONG)
    elif way == "retry":
        operation.step("ask", closed_at_first, default_retry_delay=LONG.total_seconds())
    else:
        paid = operation.wait_for("paid", LONG if way == "time-out" else None)
    operation.step("ship", effect)
    return paid
