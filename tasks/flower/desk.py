"""Does the tab's work off Tornado's loop, and never waits long for a silent Postgres."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from ...jobs.errors import Unavailable
from ...models.postgres.statement import Statement

if TYPE_CHECKING:
    from ..runtime import Runtime
    from ..services import Services

T = TypeVar("T")

_THREADS = 4
_LOOK_EVERY = 0.5
_LONGEST_SILENCE = 4.0
_FORMS_REMEMBERED = 200
_PING = Statement("SELECT 1")


class NoAnswer(Unavailable):
    """The work has been waited for long enough. If it has begun, it may yet be done."""


class Desk:
    """Its methods are for Tornado's loop alone."""

    def __init__(self, services: "Services") -> None:
        self._services = services
        # Threads of its own, so that a stalled Postgres cannot starve Flower's.
        self._threads = ThreadPoolExecutor(_THREADS, "onceproof")
        self._pinger = ThreadPoolExecutor(1, "onceproof-ping")
        self._ping: Future[None] | None = None
        self._pinged_at: float | None = None
        self._forms: OrderedDict[Hashable, Any] = OrderedDict()

    def start(self, work: Callable[["Runtime"], T]) -> Future[T]:
        return self._threads.submit(lambda: work(self._services.runtime))

    async def result(self, job: Future[T], longest: float | None = None) -> T:
        """Slow work is waited for while Postgres answers a ping, or for `longest` seconds."""
        began, waiting = time.monotonic(), asyncio.wrap_future(job)
        waiting.add_done_callback(lambda it: it.cancelled() or it.exception())
        while not (await asyncio.wait([waiting], timeout=_LOOK_EVERY))[0]:
            waited = time.monotonic() - began
            if (silence := self._silence()) > _LONGEST_SILENCE and waited > 2 * _LOOK_EVERY:
                job.cancel()
                raise NoAnswer(f"Postgres has not answered for {silence:.0f} s.")
            if longest is not None and waited > longest:
                job.cancel()
                raise NoAnswer(f"Postgres has taken over {longest:.0f} s. A table may be locked.")
        if job.cancelled():
            raise NoAnswer("Postgres has not answered.")
        return job.result()

    def once(self, form: Hashable, begin: Callable[[], T]) -> T:
        """A form that is sent again, as by a double click, gets what it began the first time."""
        if form not in self._forms:
            self._forms[form] = begin()
            if len(self._forms) > _FORMS_REMEMBERED:
                self._forms.popitem(last=False)
        begun: T = self._forms[form]
        return begun

    def forget(self, form: Hashable) -> None:
        self._forms.pop(form, None)

    def _silence(self) -> float:
        if self._ping is None or self._ping.done():
            self._ping = self._pinger.submit(self._send_ping)
        since = self._pinged_at
        return 0.0 if since is None else time.monotonic() - since

    def _send_ping(self) -> None:
        database = self._services.runtime.database
        self._pinged_at = time.monotonic()
        try:
            database.run(_PING)
        finally:  # a refusal is an answer, and the work gets one too
            self._pinged_at = None
