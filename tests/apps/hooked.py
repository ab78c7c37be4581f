"""Tasks whose hooks and signals write to the ledger, and plain ones to go before them."""

from celery import Celery, Task, signals
from celery.exceptions import Reject

from onceproof import NotApplied, Onceproof
from support.ledger import Ledger

app = Celery("hooked")
once = Onceproof(app)
ledger = Ledger()


class Hooked(Task):
    track_started = True

    def before_start(self, task_id, args, kwargs):
        ledger.record(task_id, what="before_start")

    def on_success(self, retval, task_id, args, kwargs):
        ledger.record(task_id, what="on_success")

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        ledger.record(task_id, what="on_failure")

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        ledger.record(task_id, what="after_return")


@signals.task_success.connect
@signals.task_failure.connect
def note_signal(signal, sender, **_):
    if sender.app is app:
        ledger.record(sender.request.id, what=signal.name)


@signals.task_postrun.connect
def note_ending(task, task_id, state, **_):
    if task.app is app:
        ledger.record(f"ended {task_id}", state=state)


@once.task(key="charge:{order}", base=Hooked)
def charge(order, cents=1):
    ledger.record(f"charged {order}")
    ledger.checkpoint(f"charging {order}")
    if cents < 0:
        raise NotApplied("the card was declined", retry=False)
    return cents


@once.task(key="direct:{order}", durable=False)
def direct(order):
    return order


@once.task
def keyless(value):
    return value


@once.task(bind=True, effect="idempotent", max_retries=0)
def requeues(self):
    if not self.request.delivery_info["redelivered"]:
        raise Reject("not now", requeue=True)
    return self.request.retries


@app.task
def plain(value):
    return value
