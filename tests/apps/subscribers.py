"""An app with subscribers to its own events."""

import os

from celery import Celery

from onceproof import Onceproof
from support.ledger import Ledger

app = Celery("subscribers")
once = Onceproof(app)
ledger = Ledger()


@once.task(key="work:{name}")
def work(name):
    return name


@once.task
def audit(event):
    ledger.record(f"audited {event['key']}", event=event)


@once.task(key="told:{event[key]}")
def tell(event):
    ledger.record(f"told {event['key']}")


if os.environ.get("AUDITS"):
    once.events.subscribe("operation.succeeded", audit)
