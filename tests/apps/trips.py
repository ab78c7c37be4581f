"""Workflows that stop at each place where an operator may find one."""

from celery import Celery

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("trips")
once = Onceproof(app)
ledger = Ledger()


def act(step, _result=None):
    """It is refused while the ledger has more of "break KEY" than of "mend KEY"."""
    if is_broken(step.key):
        raise NotApplied("the desk is closed", retry=False)
    ledger.record(step.key)


def is_broken(name):
    return ledger.count(f"break {name}") > ledger.count(f"mend {name}")


@once.task(name="trips.book", key="trip:{trip}", effect="steps")
def book(trip, timeout=None, password=None):
    op = current_operation()
    op.step("flight", act, undo=act)
    op.sleep("settling", 0)
    op.step("room" if is_broken(f"{op.key} code") else "hotel", act, undo=act)
    try:
        op.step("upgrade", act)
    except NotApplied:
        op.step("apologise", act)
    try:
        answer = op.wait_for("paid", timeout=timeout)
    except TimeoutError:
        answer = op.wait_for("reminded")
    ledger.record(f"{op.key} got", answer=answer)
    if answer == "declined":
        raise NotApplied("the card was declined", retry=False)
    op.sleep("until departure", 86_400 * 30)


@once.task(name="trips.visa", key="visa:{trip}", effect="steps")
def visa(trip):
    def apply(_step):
        raise NotApplied("the consulate is busy")

    current_operation().step("apply", apply, default_retry_delay=3_600)


@once.task(name="trips.notify", key="notify:{trip}")
def notify(trip):
    raise NotApplied("no such address", retry=False)
