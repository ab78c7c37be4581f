"""A worker says, in batches and under its own lease, which of our messages have reached it."""

import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from itertools import islice

from ...models import outbox_holdings, outbox_relay
from ...models.liveness import holders
from ...models.outbox import Held, Ticket
from ...models.postgres.database import Database
from .losses import report_period

_MOST_AT_ONCE = 5_000


class Holder:
    def __init__(
        self, database: Database, worker: str, ttl: float, held: Callable[[], Iterable[Held]]
    ) -> None:
        self._database = database
        self._id = f"{worker} {secrets.token_hex(6)}"  # a restarted worker keeps its name
        self._ttl = ttl
        self._held = held
        self._latest: dict[str, Ticket] = {}
        self._lock = threading.Lock()
        self._reported: set[Held] = set()
        self._reported_at: datetime | None = None
        self._has_joined = False

    def note_arrival(self, ticket: Ticket) -> None:
        with self._lock:
            self._latest[ticket.line] = max(ticket, self._latest.get(ticket.line, ticket))

    def run_once(self) -> float:
        """Most messages come and go between two reports, and cost no write."""
        if not self._has_joined:
            holders.leave(self._database, self._id)
            self._has_joined = True
        with self._lock:
            arrivals = dict(self._latest)
        held = set(self._held())
        names = {each.name for each in held}
        for some in _in_batches(each for each in self._reported - held if each.name not in names):
            outbox_holdings.let_go(self._database, self._id, some)
        self._reported &= held
        for some in _in_batches(held - self._reported):
            marked = outbox_holdings.hold(self._database, self._id, some)
            self._reported.update(each for each in some if each.name in marked)
        if arrivals:
            outbox_relay.note_overtaken(self._database, arrivals.values())
            with self._lock:
                self._latest = dict(self._latest.items() - arrivals.items())
        before, now = holders.renew(self._database, self._id, self._ttl)
        if self._reported_at not in (None, before):
            # Postgres has lost reports, so it may have marks that this worker would never remove.
            self._reported.clear()
            outbox_holdings.let_go_of_all(self._database, self._id)
        self._reported_at = now
        return report_period(self._ttl)

    def hand_back(
        self,
        messages: Collection[Held],
        *,
        of_a_pack: bool = False,
        to_pack_again: Sequence[str] = (),
    ) -> None:
        """They go out again at once, ahead of the backlog."""
        for some in _in_batches(messages) if messages else [[]]:  # it still tries a write
            outbox_holdings.hand_back(
                self._database, some, of_a_pack=of_a_pack, to_pack_again=to_pack_again
            )

    def leave(self) -> None:
        holders.leave(self._database, self._id)


def _in_batches(messages: Iterable[Held]) -> list[list[Held]]:
    rest = iter(messages)
    return list(iter(lambda: list(islice(rest, _MOST_AT_ONCE)), []))
