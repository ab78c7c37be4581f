"""A task of each effect kind, which a test can hold at any point from the lease to the result.

The gates are named "<point> <key>". "before" and "after" lie inside the body, around its effect.
"""

import asyncio
import ctypes
import os
import signal

from celery import Celery, Task, signals
from celery.concurrency import prefork
from sqlalchemy import text

from onceproof import Applied, NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("fragile")
once = Onceproof(app)
ledger = Ledger()


@signals.worker_init.connect
def hold_at_gates(**_):
    attempts = once._runtime.guard.attempts
    attempts.at_checkpoint = lambda point, key: ledger.checkpoint(f"{point} {key}")


@signals.worker_ready.connect
def notice_deaths_promptly(sender, **_):
    """Celery can take five seconds, and these tests kill many children."""
    if isinstance(sender.pool, prefork.TaskPool):
        sender.hub.call_repeatedly(0.1, sender.pool.maintain_pool)


@signals.task_internal_error.connect
@signals.task_failure.connect
def note_refused_answer(task_id, exception, **_):
    """Celery sends the first when it cannot store a result, and the second for a follower."""
    if "maxmemory" in str(exception):
        ledger.record(f"refused {task_id}")


def call_provider(operation=None):
    operation = operation or current_operation()
    ledger.checkpoint(f"before {operation.key}")
    ledger.record(operation.key, attempt=operation.attempt, provider_key=operation.idempotency_key)
    ledger.checkpoint(f"after {operation.key}")
    return f"receipt for {operation.key}"


def write_row(operation=None):
    operation = operation or current_operation()
    ledger.checkpoint(f"before {operation.key}")
    row = {"key": operation.key, "attempt": operation.attempt}
    operation.session.execute(text("INSERT INTO credits VALUES (:key, :attempt)"), row)
    operation.session.commit()
    ledger.checkpoint(f"after {operation.key}")
    return f"receipt for {operation.key}"


def ask_provider(*_):
    key = current_operation().key
    ledger.checkpoint(f"asking {key}")
    if ledger.count(key):
        return Applied(f"receipt for {key}")
    raise NotApplied("the provider has never heard of it")


def task(name, body, **options):
    @once.task(name=name, key="{key}", **options)
    def run(key):
        return body()

    return run


def take_steps():
    operation = current_operation()
    operation.step("idempotent", call_provider, effect="idempotent")
    operation.step("transactional", write_row, effect="transactional")
    operation.step("at_most_once", call_provider)
    return f"receipt for {operation.key}"


def take_steps_with_undos(middle=write_row):
    step = current_operation().step
    step("idempotent", call_provider, effect="idempotent", undo=lambda *_: call_provider())
    step("transactional", middle, effect="transactional", undo=lambda *_: write_row())
    step("at_most_once", call_provider, undo=lambda *_: call_provider())


def fail_after_steps():
    take_steps_with_undos()
    raise NotApplied("out of stock", retry=False)


def be_cancelled_in_a_step():
    key = current_operation().key
    take_steps_with_undos(lambda step: once.operations.cancel(key) and write_row())


def wait_between_steps():
    """The signal comes after the body has looked for it, and before its attempt has ended."""
    operation = current_operation()
    key = operation.key
    retries = {"autoretry_for": (TimeoutError,), "default_retry_delay": 0.05}
    operation.step("retried", lambda step: lose_the_reply(), effect="idempotent", **retries)
    try:
        paid = operation.wait_for("paid")
    finally:
        once.operations.signal(key, "paid", f"receipt for {key}")
        ledger.checkpoint(f"waiting {key}")
    ledger.checkpoint(f"signalled {key}")
    try:
        operation.sleep("nap", 0.05)
    finally:
        ledger.checkpoint(f"sleeping {key}")
    ledger.checkpoint(f"awake {key}")
    operation.step("at_most_once", call_provider)
    return paid


@once.task(name="awaits", key="{key}", effect="steps")
async def await_steps_and_time_out(key):
    async def call(*_):
        await asyncio.sleep(0)
        return call_provider()

    operation = current_operation()
    await operation.step_async("idempotent", call, effect="idempotent", undo=call)
    await operation.step_async("at_most_once", call, undo=call)
    await operation.sleep_async("nap", 0.05)
    try:
        await operation.wait_for_async("paid", 0.05)
    except TimeoutError:
        await asyncio.to_thread(ledger.checkpoint, f"timed out {key}")
        raise NotApplied("never paid", retry=False) from None


def block_in_c(library):
    """Until the test writes to the pipe. No greenlet runs meanwhile, and with PyDLL no thread."""
    key = current_operation().key
    pipe = os.open(ledger.folder / "pipe", os.O_RDWR)
    ledger.record(f"holding {key}")
    library(None).read(pipe, ctypes.create_string_buffer(1), 1)
    os.close(pipe)
    return call_provider()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def call_provider_and_die():
    call_provider()
    die()


def lose_the_reply():
    receipt = call_provider()
    if current_operation().attempt == 1:
        raise TimeoutError("no reply")
    return receipt


class DiesAfterSuccess(Task):
    def on_success(self, retval, task_id, args, kwargs):
        ledger.record(f"hook {args[0]}")
        die()


at_most_once = task("at_most_once", call_provider)
reconciled = task("reconciled", call_provider, reconcile=ask_provider, settle_time=0.5)
idempotent = task("idempotent", call_provider, effect="idempotent")
transactional = task("transactional", write_row, effect="transactional")
steps = task("steps", take_steps, effect="steps")
fails = task("fails", fail_after_steps, effect="steps")
cancelled = task("cancelled", be_cancelled_in_a_step, effect="steps")
waits = task("waits", wait_between_steps, effect="steps")
idempotent_batch = task("idempotent_batch", call_provider, effect="idempotent", batch=3)
transactional_batch = task("transactional_batch", write_row, effect="transactional", batch=3)
greedy = task("greedy", lambda: block_in_c(ctypes.PyDLL))
blocking = task("blocking", lambda: block_in_c(ctypes.CDLL))
poison = task("poison", call_provider_and_die, effect="idempotent", max_retries=2)
poison_hook = task("poison_hook", call_provider, base=DiesAfterSuccess)
unanswered = task("unanswered", lose_the_reply)
unanswered_idempotent = task(
    "unanswered_idempotent",
    lose_the_reply,
    effect="idempotent",
    autoretry_for=(TimeoutError,),
    default_retry_delay=0,
)
short_window = task("short_window", call_provider, effect="idempotent", key_window=600)

if os.environ.get("NEW_RELEASE"):
    novelty = task("novelty", call_provider)


@app.task(name="follow")
def follow(value, key):
    ledger.record(f"followed {key}", value=value)
    return value


@app.task(name="on_error")
def on_error(request, error, traceback, key):
    ledger.record(f"errback {key}", error=type(error).__name__)


@app.task(name="plain")
def plain(key):
    ledger.checkpoint(f"before {key}")
    ledger.record(key)
