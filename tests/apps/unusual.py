"""Bodies that do what the usual ones do not. VERSION stands for a deploy."""

import asyncio
import dataclasses
import os
import signal

from celery import Celery, signals
from sqlalchemy import text

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("unusual")
once = Onceproof(app)
ledger = Ledger()


async def send(name, error=None):
    await asyncio.sleep(0)
    ledger.record(name, key=current_operation().key)
    if error and current_operation().attempt == 1:
        raise error
    return "sent"


@once.task(key="lazy:{kind}")
def lazy(kind):
    if kind == "coroutine":
        return send(kind)
    return (ledger.record(kind) or "sent" for _ in range(1))


@once.task(effect="idempotent", autoretry_for=(TimeoutError,), default_retry_delay=0)
def lazy_and_flaky():
    return send("flaky", TimeoutError())


@once.task(key="lazy-step:{n}", effect="steps")
def lazy_step(n):
    return current_operation().step("send", lambda step: send("step"))


@dataclasses.dataclass
class Label:
    number: int


@once.task(key="label:{n}", effect="steps")
def label_and_mail(n):
    operation = current_operation()
    label = operation.step("label", lambda step: ledger.record("label") or Label(n))
    operation.step("mail", lambda step: ledger.record("mailed", label=label))


@once.task(key="closed:{n}", max_retries=0)
def closed(n):
    raise NotApplied("closed") if n else ConnectionRefusedError()


@once.task(key="asks:{n}", not_applied_on=(ConnectionRefusedError,), default_retry_delay=0)
def asks_another(n):
    ledger.record(f"asks:{n}")
    closed.delay(n).get(timeout=60, disable_sync_subtasks=False)


@once.task(key="inner:{n}", concurrency_key="tenant:{n}")
def inner(n):
    ledger.record("inner")


@once.task(key="outer:{n}", concurrency_key="tenant:{n}", effect="idempotent", key_window=None)
def outer(n):
    inner(n)


@once.task(key="withdraw:{n}", effect="transactional", max_retries=0)
def withdraw(n):
    session = current_operation().session
    balance = session.scalar(text("SELECT sum(cents) FROM entries"))
    ledger.record("level", level=session.scalar(text("SHOW transaction_isolation")))
    ledger.checkpoint("withdrawing")
    if balance >= 100:
        session.execute(text("INSERT INTO entries VALUES (-100)"))


@once.task(key="mail:{n}")
def mail_and_die(n):
    ledger.record(f"mail:{n}")
    os.kill(os.getpid(), signal.SIGKILL)


@once.task(key="ship:{n}", effect="steps", max_retries=0)
def ship_and_die(n):
    current_operation().step("mail", lambda step: mail_and_die.run(f"step-{n}"))


@signals.task_received.connect
def hand_to_two_processes(request, **_):
    """As the pool does, when a process dies before the worker has read that it took the request."""
    if request.type.endswith("_and_die"):
        execute = request.execute_using_pool

        def twice(pool, **options):
            if not ledger.count(f"handed {request.id}"):
                ledger.record(f"handed {request.id}")
                if (child := os.fork()) == 0:
                    request.execute()
                    os._exit(0)
                os.waitpid(child, 0)
            return execute(pool, **options)

        request.execute_using_pool = twice


if os.environ.get("VERSION") == "2":

    @once.task(name="greet", key="greet:{n}", aliases=["hello"])
    def greet(n, language="en"):
        return language
else:

    @once.task(name="greet", key="greet:{n}")
    def greet(n):
        return "old"
