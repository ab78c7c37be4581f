"""The least that an app needs, for tests of what lies around it."""

import json
import os

from celery import Celery
from sqlalchemy import text

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("orders")
app.conf.update(json.loads(os.environ.get("ORDERS_CONF", "{}")))
once = Onceproof(app)
ledger = Ledger()


@once.task(key="charge:{order}")
def charge(order, cents=100):
    ledger.checkpoint(f"charging:{order}")
    ledger.record(f"charge:{order}")
    return cents


@once.task(key="flaky:{order}")
def flaky(order):
    if current_operation().attempt == 1:
        raise NotApplied("the provider is closed", countdown=0)
    ledger.record(f"flaky:{order}")


@once.task(key="credit:{order}", effect="transactional")
def credit(order):
    current_operation().session.execute(text("INSERT INTO credits VALUES (:id)"), {"id": order})


@once.task
def echo(*args, **kwargs):
    return [args, kwargs]
