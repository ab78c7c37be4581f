"""A sweeper's chore: sends the canvas of a stalled run again, from what Postgres knows."""

import logging
from collections.abc import Callable
from datetime import datetime

from ....models.pipelines import runs
from ....models.postgres.database import Database
from ...outbox.broker import Broker
from ..pipeline import Pipeline, Registry
from .dispatch import Dispatch

logger = logging.getLogger("onceproof")

_AT_ONCE = 200
_OVERDUE_AFTER_TTLS = 20


class StalledRuns:
    """Each worker mends the pipelines that it knows, since only they can run them."""

    def __init__(
        self,
        database: Database,
        registry: Registry,
        dispatch: Dispatch,
        broker: Broker,
        queue_of: Callable[[Pipeline], str],
        ttl: float,
    ) -> None:
        self._database, self._registry, self._dispatch = database, registry, dispatch
        self._broker, self._queue_of, self._ttl = broker, queue_of, ttl
        self._epoch: str | None = None
        self._lost_at: datetime | None = None

    def run_once(self) -> bool:
        """True if more may be stalled."""
        queues = {name: self._queue_of(each) for name, each in self._registry.all().items()}
        if not queues:
            return False
        epoch = self._broker.epoch()
        if self._epoch not in (None, epoch):
            self._lost_at = runs.clock(self._database)
        self._epoch = epoch
        empty = {queue for queue in set(queues.values()) if self._broker.depth(queue) == 0}
        stalled = runs.stalled(
            self._database,
            pipelines=list(queues),
            drained=[name for name, queue in queues.items() if queue in empty],
            lost_at=self._lost_at,
            quiet=self._ttl,
            overdue=_OVERDUE_AFTER_TTLS * self._ttl,
            limit=_AT_ONCE,
        )
        for run, todo in stalled:
            with self._database.atomic() as transaction:
                if runs.note_resent(transaction, run, self._ttl):
                    logger.info("Sending run %s of the todo %r again.", run.id, todo.key)
                    self._dispatch.send(transaction, todo, run)
        return len(stalled) == _AT_ONCE
