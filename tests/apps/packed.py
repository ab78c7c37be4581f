"""Tasks that travel in packs, and a record of all that Celery tells about each call."""

import os
import signal
import time

from celery import Celery, signals
from celery.exceptions import SoftTimeLimitExceeded

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("packed")
app.conf.task_default_queue = "packed"
once = Onceproof(app)
ledger = Ledger()


def work(task, name, script="ok"):
    key, request = current_operation().key, task.request
    ledger.checkpoint(f"before {key}")
    if script == "retry" and not request.retries:
        raise NotApplied("the provider is closed", countdown=0)
    if script == "refused":
        raise NotApplied("the card was declined", retry=False)
    seen = {"retries": request.retries, "headers": request.headers.get("tenant")}
    ledger.record(key, id=request.id, **seen)
    if script == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if script == "hang":
        began = time.monotonic()
        try:
            time.sleep(600)
        except SoftTimeLimitExceeded:
            return time.monotonic() - began
    return name


def define(name, **options):
    return once.task(name=name, key=f"{name}:{{name}}", bind=True, **options)(work)


def die_after_the_third(_task, value, *_):
    if value == 2:
        os.kill(os.getpid(), signal.SIGKILL)


together = define("together", batch=10)
alone = define("alone", batch=1)
unasked = define("unasked")
repeatable = define("repeatable", batch=10, effect="idempotent", max_retries=0)
in_turn = define("in_turn", batch=10, concurrency_key=lambda name: name.partition("/")[0])
limited = define("limited", batch=10, time_limit=3)
softly_limited = define("softly_limited", batch=10, soft_time_limit=3)
hooked = define("hooked", batch=10, on_success=die_after_the_third)


def _tell(name, task_id):
    ledger.record(f"signal {task_id}", signal=name)


signals.task_received.connect(lambda request, **_: _tell("received", request.id), weak=False)
signals.task_success.connect(lambda sender, **_: _tell("success", sender.request.id), weak=False)
signals.task_failure.connect(lambda task_id, **_: _tell("failure", task_id), weak=False)
signals.task_retry.connect(lambda request, **_: _tell("retry", request.id), weak=False)


@signals.task_prerun.connect(weak=False)
def _before(task_id, task, args, **_):
    _tell("prerun", task_id)
    ledger.checkpoint(f"reached {task.name}:{args[0]}")


@signals.task_postrun.connect(weak=False)
def _after(task_id, task, args, **_):
    _tell("postrun", task_id)
    if str(args[0]).startswith("seen"):
        key = f"{task.name}:{args[0]}"
        states = once.operations.get(key).state, app.backend.get_state(task_id)
        ledger.record(f"found {key}", states=states)
    ledger.checkpoint(f"answered {task.name}:{args[0]}")
