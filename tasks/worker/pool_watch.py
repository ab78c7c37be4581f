"""What the worker's main process does for the attempts in its pool."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from celery.worker import state

from ...jobs.base.loops import Loop
from ...jobs.errors import SetupError, Unavailable
from ...jobs.liveness.leases import Lease, Leases, request_token
from ...jobs.liveness.recovery import CutOff, LeftReceipt, Recovery
from ...jobs.outbox.paces import Paces
from ...models import outbox_writes
from ...models.liveness import heartbeats as beats
from ...models.outbox import Held
from ...models.postgres.database import Database
from .holdings import Holdings

logger = logging.getLogger("onceproof")

Errand = Callable[[], bool | None]  # returns False to be tried again

# A process that was told to end gets this long. After that its attempt is the sweeper's.
_WAIT_FOR_EXIT = 5.0
_WAIT_FOR_REVOKE = 5.0
_DEAD = ("gone", "Z", "X")


class PoolWatch:
    """Celery's callbacks must not block, so they leave their work here."""

    _by_app: ClassVar[dict[Any, "PoolWatch"]] = {}

    @classmethod
    def of(cls, app: Any) -> "PoolWatch | None":
        """None unless this is the main process of a worker that is running."""
        return cls._by_app.get(app)

    def __init__(
        self,
        database: Database,
        leases: Leases,
        recovery: Recovery,
        holdings: Holdings,
        *,
        pool_has_processes: bool,
    ) -> None:
        self.pool_has_processes = pool_has_processes
        self.holdings = holdings
        self._database = database
        self._leases = leases
        self._recovery = recovery
        self._period = leases.ttl / 4
        self._errands: deque[Errand] = deque()
        self._known: list[Lease] = []
        self._stop_vouching: Callable[[], None] = lambda: None
        retry_after = min(self._period, 1.0)
        self._errand_loop = Loop("errands", self._run_errands, retry_after)
        self.paces = Paces(database, lambda: self._add(self.paces.report))
        self.before_revoke: Callable[[list[str]], None] = lambda _: None
        self.loops = [self._errand_loop]
        if pool_has_processes:
            self.loops.append(Loop("pool heartbeats", self._vouch_for_children, retry_after))

    @property
    def may_acknowledge_early(self) -> bool:
        """That makes room for one more message, which some workers must not have.

        One was told to keep none in reserve, and another has some that it cannot give back.
        """
        return not self._errands and self.holdings.consumer.prefetch_multiplier != 1

    def start(self, app: Any) -> None:
        self._by_app[app] = self
        for loop in self.loops:
            loop.start()

    def report_cut_off(
        self, cut_off: CutOff, pid: int | None, settle: Callable[[bool], None]
    ) -> None:
        """`settle` is told whether the outbox sends the message again."""
        deadline = time.monotonic() + _WAIT_FOR_EXIT
        self._add(partial(self._end_once_dead, cut_off, pid, deadline, settle))

    def report_revoked(self, task_ids: list[str]) -> Future[set[str]]:
        spared: Future[set[str]] = Future()

        def revoke() -> None:
            try:
                spared.set_result(self._recovery.revoke(task_ids))
            except Unavailable:
                raise
            except Exception:  # it is not tried again, so nobody should wait for it
                spared.set_result(set())
                raise

        self._add(revoke)
        return spared

    def revoke(self, task_ids: list[str]) -> set[str]:
        """The ids of operations that it was too late for, if Postgres says so in time."""
        is_failing = self._errand_loop.health.error is not None
        try:
            return self.report_revoked(task_ids).result(0 if is_failing else _WAIT_FOR_REVOKE)
        except TimeoutError:
            return set()

    def report_unguarded(self, key: str, task_id: str, reason: str) -> None:
        self._add(partial(self._recovery.refuse, key, task_id, reason))

    def report_turned_away(self, key: str, task_id: str, reason: str) -> None:
        self._add(partial(self._turn_away, key, task_id, reason))

    def report_rejected(self, messages: list[Held], settle: Callable[[bool], None]) -> None:
        """It stays with this worker, and takes up its room, until Postgres takes writes again.

        Rejected at once, it would come straight back, and a quorum queue would soon drop it.
        """

        def give_back() -> None:
            self.holdings.holder.hand_back(messages)
            settle(bool(messages))

        self._add(give_back)

    def report_unbegun(
        self,
        keys: list[str],
        messages: list[Held],
        to_pack_again: list[str],
        token: str,
        dying: int | None,
        then: Callable[[], None],
    ) -> None:
        """Members of a pack go back. If its process is `dying`, one of them may have its claim."""
        deadline = time.monotonic() + _WAIT_FOR_EXIT

        def give_back() -> bool:
            has_ended = dying is not None and self._has_ended(dying)
            if dying is not None and not has_ended and time.monotonic() < deadline:
                return False
            self._recovery.release_unbegun(token, keys, has_ended=has_ended)
            self.holdings.holder.hand_back(messages, of_a_pack=True, to_pack_again=to_pack_again)
            then()
            return True

        self._add(give_back)

    def report_receipts_left(self, token: str, left: Mapping[str, LeftReceipt]) -> None:
        self._add(partial(self._recovery.write_receipts_left, token, left))

    def vouch_for_greenlets(self) -> None:
        from .gevent_heartbeats import GeventHeartbeats

        heartbeats = GeventHeartbeats(
            self._database, self._leases.ttl, lambda: [r.token for r in self._long_requests()]
        )
        heartbeats.start()
        self._stop_vouching = heartbeats.stop

    def finish(self, app: Any) -> None:
        self._stop_vouching()
        for loop in self.loops:
            loop.stop(wait=1.0)
        with suppress(Unavailable, SetupError):
            self._run_errands()
        self._by_app.pop(app, None)

    def _add(self, errand: Errand) -> None:
        self._errands.append(errand)
        self._errand_loop.wake()

    def _run_errands(self) -> float:
        for _ in range(len(self._errands)):
            errand = self._errands.popleft()
            try:
                if errand() is False:
                    self._errands.append(errand)
            except (Unavailable, SetupError):
                self._errands.appendleft(errand)  # a revoke stays ahead of the death it caused
                raise
        return 0.05 if self._errands else 60.0

    def _turn_away(self, key: str, task_id: str, reason: str) -> None:
        outbox_writes.turn_away(self._database, key, task_id, reason, self._leases.ttl)
        if outbox_writes.drop_needless(self._database, key, task_id):
            logger.warning("%r has ended, so its message %s is given up.", key, task_id)

    def _end_once_dead(
        self, cut_off: CutOff, pid: int | None, deadline: float, settle: Callable[[bool], None]
    ) -> bool:
        is_left_to_outbox = False
        if pid is None or self._has_ended(pid):
            try:
                is_left_to_outbox = self._recovery.after_cut_off(cut_off)
            except Unavailable:
                raise
            except Exception:
                logger.exception("An attempt that was cut off is left to the sweeper.")
        elif time.monotonic() < deadline:
            return False
        settle(is_left_to_outbox)
        return True

    def _has_ended(self, pid: int) -> bool:
        """A greenlet has unwound by the time that it is reported."""
        return not self.pool_has_processes or _process_state(pid) in _DEAD

    def _long_requests(self) -> list[Any]:
        started_before = time.time() - self._period
        return [
            request
            for request in active_requests()
            if hasattr(request, "token") and request.time_start <= started_before
        ]

    def _vouch_for_children(self) -> float:
        """A child renews its own lease, except while its task holds the GIL."""
        tokens = [
            request.token
            for request in self._long_requests()
            if _process_state(request.worker_pid) not in (*_DEAD, "T")
        ]
        self._known = [lease for lease in self._known if request_token(lease[1]) in tokens]
        try:
            if tokens:
                self._known = beats.beat(self._database, tokens, self._leases.ttl)
        finally:
            with suppress(Unavailable):
                self._leases.extend(self._known)
        return self._period


def active_requests() -> list[Any]:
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
