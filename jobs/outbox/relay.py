"""The relay publishes what is due, and finds the messages that were lost. Any number may run."""

import logging
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from ...models import outbox, outbox_relay, outbox_writes
from ...models.liveness import chores
from ...models.outbox import WEIGHT_UNIT, Obstacle, Outgoing, Parked
from ...models.outbox_relay import Rooms, Taken
from ...models.postgres.database import Database
from ..base.codec import Receipts
from ..base.text import describe
from ..definitions.task import Definition
from ..errors import Unavailable
from ..flow import pacing
from ..flow.releases import Releases
from ..flow.sorting import hold_at_gates
from .broker import Broker, Destination, Packing
from .losses import Losses, report_period
from .paces import PackSizes
from .packs import plan_packs
from .windows import Windows

logger = logging.getLogger("onceproof")

_MOST_AT_ONCE = 500
_MOST_BYTES_AT_ONCE = 8 * 2**20
_PARKED_AT_ONCE = 1_000


class Relay:
    def __init__(
        self,
        database: Database,
        broker: Broker,
        ttl: float,
        worker: str,
        definition_of: Callable[[str], Definition | None],
        receipts: Receipts,
        lead: float = pacing.LEAD,
        *,
        packs: bool = False,
    ) -> None:
        self.releases = Releases(database, lead)
        self._receipts = receipts
        self.search_period = report_period(ttl)
        self.has_more = False  # its last pass left some that could go at once
        self._database = database
        self._broker = broker
        self._ttl = ttl
        self._worker = worker
        self._definition_of = definition_of
        self._packs = packs
        self._sizes = PackSizes(database, ttl, definition_of)
        self._windows = Windows(database, self._depth, lambda: self._sizes.largest)
        self._losses = Losses(database, broker, ttl, self._depth)
        self._epoch: str | None = None
        self._has_seen_broker = False
        self._resends_from = 0.0
        self._last_parked: Parked | None = None
        self._held: Counter[str] = Counter()  # by line, in its last pass

    def run_once(self) -> int:
        """Publishes some of what is due, and has room in the broker. Returns how many it took."""
        self.has_more = False
        if not self._has_seen_broker:
            self._look_at_broker()
        self.releases.run_if_due()
        self.releases.note_busy()
        rooms, was_holding = self._rooms(), bool(self._held)
        self._held = Counter()
        taken = outbox_relay.take(self._database, _MOST_AT_ONCE, _MOST_BYTES_AT_ONCE, rooms)
        if taken is None:
            return 0
        self.has_more = taken.left_some or len(taken.messages) == _MOST_AT_ONCE
        batch = self._without_those_at_gates(self._without_those_that_must_wait(taken), was_holding)
        if batch.messages:
            packing: dict[int, Packing] = {}
            if self._packs:
                batch, packing = plan_packs(
                    self._database, self._broker, self._sizes, self._definition_of, batch
                )
            try:
                fates = self._broker.publish(batch.messages, batch.at, packing)
            except Unavailable:
                self._has_seen_broker = False
                outbox_relay.put_back(self._database, batch)
                raise
            self._mark(batch, fates)
        return len(taken.messages)

    def seconds_until_due(self) -> float | None:
        """Or until a full window may have room, or a gate may open."""
        due_in, look_in = outbox.seconds_until_due(self._database, self._windows.full)
        self.releases.expect(look_in)
        waits = due_in, look_in, self._windows.seconds_until_look()
        return min((wait for wait in waits if wait is not None), default=None)

    def has_no_room_in(self, queues: Collection[str | None]) -> bool:
        return self._windows.resting_queues().issuperset(queues)

    def allow_for_other_relays(self) -> None:
        """What they have put in the broker takes room in this one's windows too."""
        self._windows.allow_for_other_relays()

    def search(self) -> None:
        """Makes due again whatever was lost. One relay does this for all, in turn."""
        # First, so that a relay that is cut off from the broker takes no turn from the others.
        self._look_at_broker()
        try:
            has_turn = chores.take_turn(
                self._database, "relay", self._worker, self.search_period * 0.9
            )
        except Unavailable:
            # An outage silences every worker. Each gets time to say again what it holds.
            self._resends_from = time.monotonic() + 3 * self.search_period
            raise
        if has_turn:
            self._losses.note_departures(self._epoch)
            if time.monotonic() >= self._resends_from:
                self._windows.make_room(self._losses.resend())
            self._wake_parked()
            self.releases.tidy(self._definition_of)

    def close(self) -> None:
        self._broker.close()

    def _rooms(self) -> Rooms:
        """What is held takes no room in the broker, so a backlog of that goes in growing bites."""
        rooms = self._windows.rooms()
        grown = {
            line: room + 2 * count
            for line, count in self._held.items()
            if (room := rooms.by_line.get(line, rooms.in_any_other))
        }
        return rooms._replace(by_line={**rooms.by_line, **grown}) if grown else rooms

    def _look_at_broker(self) -> None:
        self._has_seen_broker = False
        self._epoch = self._broker.epoch()
        self._has_seen_broker = True

    def _without_those_that_must_wait(self, batch: Taken) -> Taken:
        """A busy key's backlog is parked here. In the broker, it would stand before other keys."""
        parked: set[int] = set()
        for task in {row.message.task for row in batch.messages}:
            definition = self._definition_of(task)
            # A review is opened by a worker, and must not wait for a seat.
            if definition is None or not definition.has_concurrency_key or definition.policy.review:
                continue
            rows = [row for row in batch.messages if row.message.task == task]
            ids, concurrency_keys = outbox_relay.park_behind_others(
                self._database, batch, rows, definition.policy.concurrency_limit
            )
            parked.update(ids)
            if ids:  # those before them may have left just now
                outbox_writes.wake_for_seats(self._database, concurrency_keys)
        return batch._replace(messages=[row for row in batch.messages if row.id not in parked])

    def _without_those_at_gates(self, batch: Taken, was_holding: bool) -> Taken:
        held = hold_at_gates(
            self._database, self._receipts, self._definition_of, batch, is_likely=was_holding
        )
        if not held:
            return batch
        self._held = Counter(batch.lines[id_] for id_ in held)
        self.releases.expect(0.0)
        self.has_more = True
        return batch._replace(messages=[row for row in batch.messages if row.id not in held])

    def _mark(self, batch: Taken, fates: dict[int, Destination | Exception]) -> None:
        sent: dict[Destination, list[int]] = defaultdict(list)
        handed_over = []
        for row in batch.messages:
            fate, queue, body = fates[row.id], row.message.queue, row.message.body
            if isinstance(fate, Exception):
                self._mark_refused(batch, row, describe(fate))
            elif row.key is None:
                handed_over.append(row.id)
            else:
                sent[fate].append(row.id)
                if queue is not None:
                    weight = 1 + len(body.text) // WEIGHT_UNIT
                    self._windows.spend(batch.lines[row.id], queue, weight)
        if handed_over:
            outbox_relay.delete(self._database, handed_over)
        for destination, ids in sent.items():
            outbox_relay.mark_sent(self._database, batch, ids, *destination, self._epoch)

    def _mark_refused(self, batch: Taken, row: Outgoing, reason: str) -> None:
        task, task_id = row.message.task, row.message.task_id
        logger.error("Cannot publish %s[%s] yet: %s", task, task_id, reason)
        error = Obstacle.UNPUBLISHED.preamble + reason
        outbox_relay.mark_refused(self._database, batch, row.id, error, self._ttl)
        if row.key is not None and outbox_writes.drop_needless(self._database, row.key, task_id):
            logger.warning("%r has ended, so its message %s is given up.", row.key, task_id)

    def _depth(self, queue: str) -> int:
        try:
            return self._broker.depth(queue)
        except Unavailable:
            raise
        except Exception as error:  # one broken queue must not end the search through the others
            logger.error("Cannot count the messages in %r: %s", queue, describe(error))
            return sys.maxsize

    def _wake_parked(self) -> None:
        """An ending wakes those that wait for it. This catches a wake-up that a crash cut off."""
        parked = outbox.parked_after(self._database, self._last_parked, _PARKED_AT_ONCE)
        self._last_parked = parked[-1] if len(parked) == _PARKED_AT_ONCE else None
        if keys := list({row.key for row in parked if row.can_go}):
            outbox_writes.wake_duplicates(self._database, keys)
        if concurrency_keys := list(
            {row.concurrency_key for row in parked if row.concurrency_key is not None}
        ):
            outbox_writes.wake_for_seats(self._database, concurrency_keys)
