"""What the worker's main process does for the attempts in its pool."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from celery.worker import state

from ..jobs.errors import Unavailable
from ..jobs.loops import Loop
from ..jobs.operations.leases import Lease, Leases
from ..jobs.operations.recovery import Recovery
from ..models import transitions
from ..models.database import Database

# A process that was told to end gets this long. After that its attempt is the sweeper's.
_WAIT_FOR_EXIT = 5.0


class Supervisor:
    """Celery's callbacks must not block, so they leave their work here."""

    def __init__(self, database: Database, leases: Leases, recovery: Recovery) -> None:
        self._database = database
        self._leases = leases
        self._recovery = recovery
        self._period = leases.ttl / 4
        self._errands: deque[Callable[[], bool | None]] = deque()
        self._known: list[Lease] = []
        self.loops = [
            Loop("errands", self._run_errands, min(self._period, 1.0)),
            Loop("pool heartbeats", self._vouch_for_children, min(self._period, 1.0)),
        ]

    def report_death(self, token: str, pid: int | None, reason: str) -> None:
        # In a thread or a greenlet, the attempt may still be running, and ends itself.
        if pid is not None and pid != os.getpid():
            deadline = time.monotonic() + _WAIT_FOR_EXIT
            self._add(partial(self._end_once_dead, token, pid, reason, deadline))

    def report_revoked(self, task_ids: list[str]) -> None:
        self._add(partial(self._recovery.revoke, task_ids))

    def report_unguarded(self, key: str, task_id: str, reason: str) -> None:
        self._add(partial(self._recovery.refuse, key, task_id, reason))

    def finish(self) -> None:
        for loop in self.loops:
            loop.stop()
        with suppress(Unavailable):
            self._run_errands()

    def _add(self, errand: Callable[[], bool | None]) -> None:
        self._errands.append(errand)
        self.loops[0].wake()

    def _run_errands(self) -> float:
        """An errand returns False to be tried again."""
        for _ in range(len(self._errands)):
            errand = self._errands.popleft()
            try:
                if errand() is False:
                    self._errands.append(errand)
            except Unavailable:
                self._errands.append(errand)
                raise
        return 0.05 if self._errands else 60.0

    def _end_once_dead(self, token: str, pid: int, reason: str, deadline: float) -> bool:
        if _process_state(pid) not in ("gone", "Z", "X"):
            return time.monotonic() > deadline
        self._recovery.after_death(token, reason)
        return True

    def _vouch_for_children(self) -> float:
        """A child renews its own lease, except while its task holds the GIL."""
        started_before = time.time() - self._period
        tokens = [
            request.token
            for request in _active_requests()
            if hasattr(request, "token")
            and request.worker_pid not in (None, os.getpid())
            and request.time_start <= started_before
            and _process_state(request.worker_pid) not in ("gone", "Z", "X", "T")
        ]
        self._known = [lease for lease in self._known if lease[1] in tokens]
        try:
            if tokens:
                self._known = transitions.heartbeat(self._database, tokens, self._leases.ttl)
        finally:
            with suppress(Unavailable):
                self._leases.extend(self._known)
        return self._period


def _active_requests() -> list[Any]:
    while True:
        with suppress(RuntimeError):  # the consumer changed the set while it was read
            return list(state.active_requests)


def _process_state(pid: int) -> str:
    """Linux's letter, such as T for stopped and Z for dead; elsewhere only whether it is gone."""
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except ProcessLookupError:
        return "gone"
    except OSError:
        return "unknown"
