"""Guarded tasks whose hooks and followers go wrong."""

from celery import Celery, Task

from onceproof import NotApplied, Onceproof
from support.ledger import Ledger

app = Celery("customised")
once = Onceproof(app)
ledger = Ledger()


class BrokenHook(Task):
    def on_success(self, retval, task_id, args, kwargs):
        raise ConnectionError("the metrics server is down")


@once.task(key="hooked:{name}", base=BrokenHook)
def hooked(name):
    return name


class SlowFailureHook(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        ledger.checkpoint("failure stored")


@once.task(key="tracked:{name}", base=SlowFailureHook, track_started=True)
def tracked(name):
    raise NotApplied("the card was declined", retry=False)


@once.task(key="fine:{name}")
def fine(name):
    return name


@once.task(key="refused:{name}")
def refused(name):
    raise NotApplied("the card was declined", retry=False)


@app.task
def follow(name):
    ledger.record(f"followed {name}")


@app.task
def takes_nothing():
    pass


@app.task
def broken_errback(request, error, traceback):
    ledger.record(f"followed {request.args[0]}")
    raise ValueError("a bug in the errback")
