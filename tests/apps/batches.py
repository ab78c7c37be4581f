"""Members that end in every way, and calls to follow them."""

from celery import Celery

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("batches")
once = Onceproof(app)
ledger = Ledger()


@once.task(key="send:{name}")
def send(name, trouble=None):
    ledger.checkpoint(name)
    if trouble == "refused" and current_operation().attempt == 1:
        raise NotApplied("the address is unknown", retry=False)
    ledger.record(name)
    if trouble == "timeout":
        raise TimeoutError("no reply")


@once.task(key="book:{name}", effect="transactional")
def book(name):
    ledger.checkpoint(name)


@once.task(key="fan:{name}", effect="transactional")
def fan_out(name, parts):
    calls = [book.s(f"{name}-{part}") for part in range(parts)]
    once.enqueue_many(calls, current_operation().session, group=name, then=report.s(name))


@once.task(key="hand-on:{how}", effect="transactional", bind=True)
def hand_on(self, how):
    if how == "chain":
        raise self.replace(send.si("first of chain") | send.si("last of chain"))
    raise self.replace(send.s(f"heir {how}", how))


@once.task
def report(counts, name):
    ledger.record(f"report {name}", counts={state: n for state, n in counts.items() if n})
