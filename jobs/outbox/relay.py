"""The relay publishes what is due, and finds the messages that were lost. Any number may run."""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable

from ...models import chores, outbox, outbox_writes
from ...models.outbox import Obstacle, Outgoing, Parked
from ...models.outbox_writes import Taken
from ...models.postgres.database import Database
from ..base.text import describe
from ..definitions.task import Definition
from ..errors import Unavailable
from .broker import Broker

logger = logging.getLogger("onceproof")

BATCH = 500
_MOST_AT_ONCE = 20_000
_PARKED_AT_ONCE = 1_000
_OVERDUE_AT_ONCE = 100
_OVERDUE_AFTER_TTLS = 20


class Relay:
    def __init__(
        self,
        database: Database,
        broker: Broker,
        ttl: float,
        worker: str,
        definition_of: Callable[[str], Definition | None],
    ) -> None:
        self.search_period = ttl / 3
        self._database = database
        self._broker = broker
        self._ttl = ttl
        self._worker = worker
        self._definition_of = definition_of
        self._epoch: str | None = None
        self._has_seen_broker = False
        self._last_parked: Parked | None = None

    def run_once(self) -> int:
        """Publishes one batch of what is due. Returns its size."""
        if not self._has_seen_broker:
            self._look_at_broker()
        taken = outbox_writes.take(self._database, BATCH)
        batch = self._without_those_that_must_wait(taken)
        if not batch.messages:
            return len(taken.messages)
        try:
            fates = self._broker.publish(batch.messages)
        except Unavailable:
            self._has_seen_broker = False
            outbox_writes.put_back(self._database, batch)
            raise
        self._mark(batch, fates)
        return len(taken.messages)

    def seconds_until_due(self) -> float | None:
        return outbox.seconds_until_due(self._database)

    def search(self) -> None:
        """Makes due again whatever was lost. One relay does this for all, in turn."""
        # First, so that a relay that is cut off from the broker takes no turn from the others.
        self._look_at_broker()
        if chores.take_turn(self._database, "relay", self._worker, self.search_period * 0.9):
            self._note_missing()
            while (
                outbox_writes.resend_abandoned(self._database, self._ttl, BATCH * 10) == BATCH * 10
            ):
                self.run_once()
            self._wake_parked()

    def _look_at_broker(self) -> None:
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
            ids, concurrency_keys = outbox_writes.park_behind_others(
                self._database, batch, rows, definition.policy.concurrency_limit
            )
            parked.update(ids)
            if ids:  # those before them may have left just now
                outbox_writes.wake_for_seats(self._database, concurrency_keys)
        return batch._replace(messages=[row for row in batch.messages if row.id not in parked])

    def _mark(self, batch: Taken, fates: dict[int, str | Exception | None]) -> None:
        sent: dict[str | None, list[int]] = defaultdict(list)
        handed_over = []
        for row in batch.messages:
            fate = fates[row.id]
            if isinstance(fate, Exception):
                self._mark_refused(batch, row, describe(fate))
            elif row.key is None:
                handed_over.append(row.id)
            else:
                sent[fate].append(row.id)
        if handed_over:
            outbox_writes.delete(self._database, handed_over)
        for queue, ids in sent.items():
            outbox_writes.mark_sent(self._database, batch, ids, queue, self._epoch)

    def _mark_refused(self, batch: Taken, row: Outgoing, reason: str) -> None:
        task, task_id = row.message.task, row.message.task_id
        logger.error("Cannot publish %s[%s] yet: %s", task, task_id, reason)
        error = Obstacle.UNPUBLISHED.preamble + reason
        outbox_writes.mark_refused(self._database, batch, row.id, error, self._ttl)
        if row.key is not None and outbox_writes.drop_needless(self._database, row.key, task_id):
            logger.warning("%r has ended, so its message %s is given up.", row.key, task_id)

    def _note_missing(self) -> None:
        """Notes which sent messages are no longer in the broker. They get one `lease_ttl` to end.

        A queue of depth n holds at most n of ours, or n packs, and those are the newest. So a
        backlog that is merely slow is never sent again, and an empty queue holds none of them.
        """
        queues = outbox.sent_by_queue(self._database, self._epoch)
        if self._epoch is not None and any(of_old_epoch for _, _, of_old_epoch in queues):
            outbox_writes.note_broker_lost(self._database, self._epoch, _MOST_AT_ONCE)
        for queue, sent, of_old_epoch in queues:
            if queue is not None and (gone := sent - of_old_epoch - self._depth(queue)) > 0:
                outbox_writes.note_left_broker(self._database, queue, min(gone, _MOST_AT_ONCE))
        if queues:
            # Other senders' messages can fill a queue, and hide a loss from the count.
            age = _OVERDUE_AFTER_TTLS * self._ttl
            outbox_writes.note_overdue(self._database, age, _OVERDUE_AT_ONCE)

    def _depth(self, queue: str) -> int:
        try:
            return self._broker.depth(queue) * self._broker.largest_pack()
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
