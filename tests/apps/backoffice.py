"""An app that leaves something of every kind for Flower to show."""

from celery import Celery

from onceproof import Applied, Check, NotApplied, Onceproof, Work, current_operation
from support.ledger import Ledger

app = Celery("backoffice")
once = Onceproof(app)
ledger = Ledger()


class ReadTimeoutError(Exception):
    pass


def call_provider(error):
    operation = current_operation()
    ledger.record(operation.key)
    ledger.checkpoint(operation.key)
    if error and operation.attempt == 1:
        raise (ReadTimeoutError if error == "no body" else TimeoutError)(error)
    return {"attempt": operation.attempt}


@once.task(name="shop.charge", key="charge:{order}", breaker=None)
def charge(order, error=None):
    return call_provider(error)


@once.task(name="shop.send_receipt", key="receipt:{order}")
def send_receipt(order, error=None):
    return call_provider(error)


@once.task(name="shop.quote", key="quote:{order}")
def quote(order, error=None):
    return call_provider(error)


def ask_bank(order):
    return Applied("found") if ledger.count("the bank is back") else None


@once.task(name="shop.wire", key="wire:{order}", reconcile=ask_bank, settle_time=600)
def wire(order):
    return call_provider("the bank is silent")


@once.task(name="shop.refund", key="refund:{order}", review=True)
def refund(order, cents=100):
    return call_provider(None)


@once.task(name="shop.reserve", key="reserve:{order}")
def reserve(order):
    if current_operation().attempt == 1:
        raise NotApplied("out of stock", retry=False)


@once.task(name="shop.ship", key="ship:{order}", effect="steps")
def ship(order):
    current_operation().step("label", lambda step: call_provider("the carrier is silent"))


@app.task(name="shop.plain")
def plain(order):
    return order


def plan(assignment):
    return f"Export the invoices as CSV. {assignment.feedback}".strip()


def export(assignment):
    return Work(assignment.params.get("summary", "wrote 1,204 rows"), data={"rows": 1204})


def recount(assignment, work):
    rows = assignment.params.get("rows", 1204)
    return [
        Check("every row has a total", True),
        Check("row count matches the source", rows == 1204, f"1204 of {rows}"),
    ]


once.pipeline("export", workers=[export], verifier=recount)
once.pipeline("planned-export", workers=[export], verifier=recount, planner=plan)
