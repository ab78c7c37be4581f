"""A guarded app with a task of each kind. Effects go to a ledger outside the system."""

import os
import signal
import time

from celery import Celery
from sqlalchemy import text

from onceproof import Applied, NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("shop")
app.conf.task_default_queue = "shop"
once = Onceproof(app)
ledger = Ledger()


def effect(name=None):
    """Applies the current operation's effect, with a gate on either side."""
    operation = current_operation()
    name = name or operation.key
    ledger.checkpoint(f"before {name}")
    ledger.record(name, attempt=operation.attempt, provider_key=operation.idempotency_key)
    ledger.checkpoint(f"after {name}")


def act(script):
    """Does what the script says for this attempt; its last line stands for all later ones."""
    line = script[min(current_operation().attempt, len(script)) - 1]
    if line == "not_applied":
        raise NotApplied("the provider is closed", countdown=0)
    if line == "refused":
        raise NotApplied("the card was declined", retry=False)
    if line == "unreachable":
        raise ConnectionRefusedError("nobody listens")
    effect()
    if line == "timeout":
        raise TimeoutError("no reply")
    if line == "bug":
        raise ValueError("a bug after the call")
    if line == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if line == "hang":
        time.sleep(600)
    return {"attempt": current_operation().attempt}


QUICK = {"default_retry_delay": 0, "max_retries": 2, "not_applied_on": (ConnectionRefusedError,)}


@once.task(key="charge:{order}", ignore_args=["trace"])
def charge(order, cents=100, trace=None):
    effect()
    return {"order": order, "cents": cents}


@once.task(key="mail:{order}", **QUICK)
def mail(order, script=("ok",)):
    return act(script)


@once.task(key="pay:{order}", effect="idempotent", autoretry_for=(TimeoutError,), **QUICK)
def pay(order, script=("ok",)):
    return act(script)


@once.task(key="credit:{order}", effect="transactional", autoretry_for=(TimeoutError,), **QUICK)
def credit(order, script=("ok",)):
    session = current_operation().session
    session.execute(text("INSERT INTO credits VALUES (:order)"), {"order": str(order)})
    session.commit()
    return act(script)


def look_in_ledger(order):
    key = current_operation().key
    ledger.record(f"asked {key}")
    if ledger.count(f"silent {key}"):
        return None
    if ledger.count(key):
        return Applied({"found": order})
    raise NotApplied("the provider has never heard of it")


@once.task(key="wire:{order}", reconcile=look_in_ledger, settle_time=1, **QUICK)
def wire(order, script=("ok",)):
    if script[0] == "lost_request" and current_operation().attempt == 1:
        raise TimeoutError("the request never arrived")
    return act(script)


@once.task(key="ship:{order}", effect="steps", autoretry_for=(TimeoutError,), **QUICK)
def ship(order, label=("ok",), notify=("ok",), reconciles=False, swallows=False):
    operation = current_operation()
    bought = operation.step("label", lambda step: act(label), effect="idempotent")
    reconcile = {"reconcile": lambda step: look_in_ledger(order), "settle_time": 1}
    try:
        told = operation.step(
            "notify", lambda step: act(notify), **(reconcile if reconciles else {})
        )
    except Exception:
        if not swallows:
            raise
        told = None
    return [bought, told]


@once.task(key="refund:{order}", review=True, ignore_args=["note"], **QUICK)
def refund(order, script=("ok",), note=None):
    ledger.record(f"note {order}", note=note)
    return act(script)


@once.task(key="bulk:{order}", effect="idempotent", batch=10, **QUICK)
def bulk(order, script=("ok",)):
    return act(script)


@once.task(key="sync:{order}", concurrency_key="customer:{customer}")
def sync(customer, order):
    ledger.record(f"start {customer}", order=order)
    effect()
    ledger.record(f"end {customer}", order=order)


@once.task(key="export:{order}", concurrency_key="tenant:{tenant}", concurrency_limit=2)
def export(tenant, order):
    ledger.record(f"start {tenant}", order=order)
    ledger.checkpoint(f"busy {tenant}")
    effect()
    ledger.record(f"end {tenant}", order=order)


@once.task(key="report:{order}", concurrency_key="tenant:{tenant}", max_retries=float("inf"))
def report(tenant, order):
    effect()


@once.task(key="index:{order}", effect="idempotent", batch=10, concurrency_key="site:{site}")
def index(site, order):
    effect()


@once.task
def keyless(name):
    effect(name)
    return name


@once.task
def other_keyless(name):
    effect(name)
    return name


@once.task(key="watch:{order}", effect="idempotent")
def watch(order):
    ledger.record(f"watching {order}")
    while not current_operation().cancel_requested:
        time.sleep(0.05)
    raise NotApplied("stopped on request")


@app.task
def follow(value, name):
    ledger.record(f"followed {name}", value=value)
    return value


@app.task
def on_error(request, error, traceback):
    ledger.record(f"errback {request.id}", error=type(error).__name__)


@app.task
def plain(name):
    ledger.record(name)
    return name
