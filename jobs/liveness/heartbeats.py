"""Keeps a process's attempts alive, and does their bookkeeping off the hot path.

Redis and Postgres each get a thread, so that one being out of reach never silences the other.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import Any, TypeVar

from ...config.per_process import PerProcess
from ...models import outbox_writes
from ...models.liveness import heartbeats
from ...models.postgres.database import Database
from ..base.loops import Health, Loop
from ..errors import Unavailable
from .leases import Lease, Leases
from .witnesses import Witnesses

T = TypeVar("T")

_GATHER_FOR = 0.25
_MOST_AT_ONCE = 2_000


class Hold:
    """The leases of one delivery. They are renewed and its claims get heartbeats."""

    __slots__ = ("has_ended", "keys", "refusal", "since", "token")

    def __init__(self, token: str) -> None:
        self.token = token
        self.keys: set[str] = set()
        self.refusal: Unavailable | None = None
        self.since = time.monotonic()
        self.has_ended = False

    def part_with(self, key: str) -> "Hold":
        """One of its leases, as a hold of its own."""
        part = Hold(self.token)
        part.refusal, part.since = self.refusal, self.since
        if key in self.keys:
            self.keys.remove(key)
            part.keys.add(key)
        return part


class Heartbeats:
    def __init__(
        self, database: Database, leases: Leases, witnesses: PerProcess[Witnesses]
    ) -> None:
        self._witnesses = witnesses
        self._database = database
        self._leases = leases
        self._period = leases.ttl / 4
        self._holds: set[Hold] = set()
        self._to_release: deque[Lease] = deque()
        self._to_clear: deque[tuple[str, str]] = deque()
        self._renewed_at = self._beaten_at = 0.0
        self._acquiring = Health("lease store")
        retry_after = min(self._period, 0.5)
        self._redis = Loop("leases", self._tend_leases, retry_after)
        self._postgres = Loop("heartbeats", self._tend_claims, retry_after)

    def take(self, key: str, token: str) -> Hold:
        """Never fails: the hold says whether it got the lease."""
        hold = self._ask_for([key], token, lambda: [self._leases.acquire(key, token)])
        self.keep(hold)
        return hold

    def take_for_pack(self, keys: list[str], token: str) -> Hold:
        """Also those that the token has already. None is renewed until it is kept."""
        return self._ask_for(keys, token, lambda: self._leases.hold([(it, token) for it in keys]))

    def keep(self, hold: Hold) -> None:
        self._holds.add(hold)

    def let_go(self, hold: Hold, *, has_succeeded: bool = False) -> None:
        self._holds.discard(hold)
        hold.has_ended = True
        leases = [(key, hold.token) for key in hold.keys]
        # Nobody needs the lease of an operation that has succeeded, so those go in batches.
        if not has_succeeded:
            with suppress(Unavailable):
                self._leases.release(leases)
                return
        _queue(self._to_release, leases, self._redis)

    def clear_soon(self, key: str, task_id: str) -> None:
        _queue(self._to_clear, [(key, task_id)], self._postgres)

    def flush(self) -> None:
        """What is left undone only costs a replay, or a lease that lapses by itself."""
        with suppress(Unavailable):
            while self._to_clear:
                self._clear()
            while self._to_release:
                self._release()

    def stop(self) -> None:
        self._redis.stop()
        self._postgres.stop()
        self.flush()

    def report(self) -> dict[str, Any]:
        return {loop.health.name: loop.health.report() for loop in (self._redis, self._postgres)}

    def _ask_for(self, keys: list[str], token: str, ask: Callable[[], list[bool]]) -> Hold:
        self._redis.start()
        self._postgres.start()
        hold = Hold(token)
        try:
            hold.keys = set(compress(keys, ask()))
        except Unavailable as refusal:
            hold.refusal = refusal
            self._acquiring.failed(refusal)
        else:
            self._acquiring.passed()
        return hold

    def _tend_leases(self) -> float:
        if time.monotonic() - self._renewed_at >= self._period / 2:
            holds = self._long_holds()
            self._leases.renew([(key, hold.token) for hold in holds for key in hold.keys])
            self._renewed_at = time.monotonic()
            for hold in holds:
                if hold.has_ended:  # meanwhile, so its leases may have been written again
                    self._to_release.extend((key, hold.token) for key in hold.keys)
        wait = self._work_off(self._to_release, self._release)
        if witnesses := self._witnesses.peek():
            with suppress(Unavailable):  # whoever needs a lease reports the outage
                witnesses.share()
        return wait

    def _tend_claims(self) -> float:
        if time.monotonic() - self._beaten_at >= self._period / 2:
            if holds := self._long_holds():
                tokens = [hold.token for hold in holds]
                heartbeats.beat(self._database, tokens, self._leases.ttl)
            self._beaten_at = time.monotonic()
        return self._work_off(self._to_clear, self._clear)

    def _work_off(self, waiting: deque[Any], work: Any) -> float:
        if waiting:
            if len(waiting) < _MOST_AT_ONCE:
                time.sleep(min(_GATHER_FOR, self._period))
            work()
        return 0.0 if waiting else self._period

    def _long_holds(self) -> list[Hold]:
        young = time.monotonic() - self._period
        return [hold for hold in self._holds.copy() if hold.since <= young]

    def _release(self) -> None:
        self._leases.release(_drain(self._to_release))

    def _clear(self) -> None:
        answered = _drain(self._to_clear)
        try:
            outbox_writes.clear(self._database, answered)
        except Unavailable:
            self._to_clear.extendleft(answered)
            raise


def _queue(waiting: deque[T], items: list[T], loop: Loop) -> None:
    was_empty = not waiting
    waiting.extend(items)
    if was_empty:
        loop.wake()


def _drain(waiting: deque[T]) -> list[T]:
    items: list[T] = []
    with suppress(IndexError):
        while len(items) < _MOST_AT_ONCE:
            items.append(waiting.popleft())
    return items
