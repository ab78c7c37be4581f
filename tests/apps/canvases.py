"""Members and followers that a test can hold, or kill, on either side of the followers' commit."""

from celery import Celery, signals
from celery.backends.cache import CacheBackend
from celery.concurrency import prefork

from onceproof import NotApplied, Onceproof
from onceproof.tasks.canvases.followers import Followers
from support.ledger import Ledger

app = Celery("canvases")
once = Onceproof(app)
ledger = Ledger()


class CountingBackend(CacheBackend):
    """Like most backends, it would count a copy as another member."""

    def __init__(self, app, **_):
        super().__init__(app, url="memory://")

    def on_chord_part_return(self, request, state, result, **_):
        ledger.record(f"counted {request.args[0]}")


@signals.worker_init.connect
def hold_at_gates(**_):
    commit = Followers._commit

    def between_gates(self, *args):
        ledger.checkpoint(f"unfollowed {self._key}")
        commit(self, *args)
        ledger.checkpoint(f"followed {self._key}")

    Followers._commit = between_gates


@signals.worker_ready.connect
def notice_deaths_promptly(sender, **_):
    if isinstance(sender.pool, prefork.TaskPool):
        sender.hub.call_repeatedly(0.1, sender.pool.maintain_pool)


@once.task(name="member", key="{name}")
def member(name):
    ledger.checkpoint(f"in {name}")
    ledger.record(name)
    if name.startswith("refused"):
        raise NotApplied("closed", retry=False)
    return name


@once.task(name="counted", key="{name}", backend=CountingBackend(app))
def counted(name):
    return name


@once.task(name="guarded")
def guarded(value, name):
    ledger.record(f"guarded {name}", value=value)


@once.task(name="inquest")
def inquest(request, error, traceback, name):
    ledger.record(f"inquest {name}", value=request.args)


@app.task(name="plain")
def plain(value, name):
    ledger.record(f"plain {name}", value=value)
