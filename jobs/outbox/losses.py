"""Finds the messages that are neither in the broker nor with a worker that lives.

A message has left the broker when the broker has lost its data, when its queue is seen empty, or
when a later one of its line has arrived. It is lost when, after that, every worker has reported and
none holds it. Nothing is concluded from how long it has waited.
"""

from collections import Counter
from collections.abc import Callable

from ...models import outbox, outbox_relay
from ...models.liveness import served_queues
from ...models.outbox import SentLine
from ...models.postgres.database import Database
from .broker import Broker

_MOST_AT_ONCE = 20_000


def report_period(ttl: float) -> float:
    """How often each worker says what it holds, and one relay looks for what nobody does."""
    return ttl / 5


class Losses:
    def __init__(
        self, database: Database, broker: Broker, ttl: float, depth: Callable[[str], int]
    ) -> None:
        self._database = database
        self._broker = broker
        self._ttl = ttl
        self._depth = depth
        self._patience = 3 * report_period(ttl)

    def note_departures(self, epoch: str | None) -> None:
        """Those that a later message has overtaken are noted by the worker that got it."""
        lines = outbox.sent_lines(self._database, epoch)
        if epoch is not None and any(line.of_old_epoch for line in lines):
            outbox_relay.note_broker_lost(self._database, epoch, _MOST_AT_ONCE)
        queues = {line.queue for line in lines if line.queue is not None}
        depths = {queue: self._depth(queue) for queue in queues}
        for queue, depth in depths.items():
            if depth == 0:
                outbox_relay.note_queue_empty(self._database, queue, lines[0].now, _MOST_AT_ONCE)
        unclear = [line for line in lines if self._needs_marker(line, depths.get(line.queue or ""))]
        served = served_queues.served(self._database, self._ttl) if unclear else set()
        for line in unclear:
            if (line.queue is None or line.queue in served) and (
                last := outbox_relay.take_for_marker(self._database, line.last_id)
            ):
                self._broker.publish_marker(last, line.now)

    def resend(self) -> Counter[str]:
        """Makes them due, and counts them by line."""
        return Counter(outbox_relay.resend_abandoned(self._database, self._patience, _MOST_AT_ONCE))

    def _needs_marker(self, line: SentLine, depth: int | None) -> bool:
        """Nothing of ours comes behind its last message, and others may keep the queue busy."""
        # A depth that matches is most likely ours, but may be as many messages of others.
        patience = 4 * self._ttl if depth == line.rows else self._patience
        if depth == 0 or line.of_old_epoch or line.quiet_for < patience:
            return False
        return line.marked_ago is None or line.marked_ago > max(4 * self._ttl, line.quiet_for / 2)
