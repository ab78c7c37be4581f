"""Celery alone, for the tests of the harness."""

from celery import Celery

from support.ledger import Ledger

app = Celery("unguarded")
ledger = Ledger()


@app.task
def note(name):
    ledger.checkpoint(name)
    ledger.record(name)
    return name
