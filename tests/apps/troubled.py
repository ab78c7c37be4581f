"""Tasks that go wrong, and listeners such as an error tracker has."""

import logging
import os
import signal
import time

from celery import Celery, current_task, signals
from celery.concurrency import prefork

from onceproof import Applied, NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("troubled")
once = Onceproof(app)
ledger = Ledger()


def follow(script, password=""):
    line = script[current_operation().attempt - 1]
    ledger.checkpoint(f"working {current_operation().key}")
    if line == "busy":
        raise NotApplied("busy", countdown=0)
    if line == "bug":
        raise ValueError(f"no rate for {password}")
    if line == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if line == "hang":
        time.sleep(600)


@once.task(key="tax:{order}")
def tax(order, script, password=""):
    follow(script, password)


@once.task(key="index:{order}", effect="idempotent", batch=10)
def index(order, script):
    follow(script)


def look_up(order):
    ledger.record(f"asked {order}")
    if ledger.count(f"asked {order}") == 1:
        raise KeyError("status")
    return Applied("found")


@once.task(key="wire:{order}", reconcile=look_up, settle_time=0)
def wire(order):
    follow(["bug"])


@once.task(key="ship:{order}", effect="steps")
def ship(order):
    current_operation().step("label", lambda _: follow(["busy", "bug"]), max_retries=2)


@once.task
def quiet():
    pass


@app.task
def on_error(request, error, traceback):
    ledger.record(f"errback {request.id}")


class Tracker(logging.Handler):
    def emit(self, record):
        if record.exc_info and current_task:
            error = record.exc_info[0].__name__
            ledger.record(f"heard {current_task.request.id}", what="log", error=error)


@signals.worker_process_init.connect
def listen(**_):
    def note(signal, sender, exception=None, reason=None, **_):
        error = type(exception or reason).__name__
        ledger.record(f"heard {sender.request.id}", what=signal.name, error=error)

    def note_end(task_id, state, **_):
        ledger.record(f"{state} {task_id}")

    logging.getLogger("onceproof").addHandler(Tracker(logging.ERROR))
    signals.task_failure.connect(note, weak=False)
    signals.task_retry.connect(note, weak=False)
    signals.task_postrun.connect(note_end, weak=False)


@signals.celeryd_init.connect
def start_sentry(**_):
    """Only in a worker, since it patches Celery for good. Its events go to the ledger."""
    import sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    def keep(event, _hint):
        errors = [it["type"] for it in event.get("exception", {}).get("values", ())]
        if errors and current_task:
            ledger.record(f"sentry {current_task.request.id}", errors=errors)

    class Nowhere(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            pass

    from_the_log = [LoggingIntegration(event_level=logging.ERROR)]
    sentry_sdk.init(
        transport=Nowhere(),
        before_send=keep,
        integrations=from_the_log if "SENTRY_READS_THE_LOG" in os.environ else [],
    )


@signals.worker_ready.connect
def notice_deaths_promptly(sender, **_):
    if isinstance(sender.pool, prefork.TaskPool):
        sender.hub.call_repeatedly(0.1, sender.pool.maintain_pool)
