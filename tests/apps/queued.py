"""Notes every message that arrives, so that a copy shows."""

import json
import os

from celery import Celery, signals
from kombu import Exchange, Queue

from onceproof import Onceproof
from support.ledger import Ledger

app = Celery("queued")
app.conf.update(json.loads(os.environ.get("QUEUED_CONF", "{}")))
if arguments := os.environ.get("QUEUE_ARGUMENTS"):
    name = app.conf.task_default_queue
    exchange = Exchange(name, "topic")
    app.conf.task_queues = [Queue(name, exchange, name, queue_arguments=json.loads(arguments))]
once = Onceproof(app)
ledger = Ledger()


@signals.task_received.connect
def note_arrival(request, **_):
    ledger.record(f"arrived {request.args[0]}")
    ledger.checkpoint(f"receiving {request.args[0]}")


def work(name, padding=""):
    ledger.checkpoint(name)
    ledger.record(f"ran {name}")


job = once.task(name="job", key="{name}")(work)
limited = once.task(name="limited", key="{name}", rate_limit="1/s")(work)
hourly = once.task(name="hourly", key="{name}", rate_limit="1/h")(work)
plain = app.task(name="plain")(work)
