"""A task for each kind of flow control. Effects go to a ledger outside the system."""

from celery import Celery

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("flowing")
once = Onceproof(app)
ledger = Ledger()
OUTAGE = ledger.folder / "outage"


@once.task(key="hourly:{n}", rate="4/h")
def hourly(n):
    ledger.record("hourly")


@once.task(key="paced:{n}", rate="5/s")
def paced(n):
    ledger.record("paced")


@once.task(key="mail:{n}")
def mail(n):
    ledger.record(f"mail:{n}")


@once.task(key="pay:{n}")
def pay(n):
    ledger.record(f"pay:{n}")


@once.task(effect="idempotent")
def note():
    ledger.record("note")


@once.task(name="ship", key="ship:{n}", breaker=3)
def ship(n):
    if OUTAGE.exists():
        ledger.record("time-out")
        raise TimeoutError
    ledger.record(f"ship:{n}")


@once.task(key="hook:{tenant}:{n}", concurrency_key="tenant:{tenant}", ordered=True)
def hook(tenant, n):
    if n % 3 == 0 and current_operation().attempt == 1:
        raise NotApplied("503", countdown=0.1)
    ledger.record(f"hook {tenant}", n=n)


@once.task(key="index:{subject}", effect="idempotent", debounce=0.2)
def index(subject, version):
    ledger.record(f"index {subject}", version=version, key=current_operation().key)
    return current_operation().key
