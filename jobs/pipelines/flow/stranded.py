"""A sweeper's chore, for runs that no message in the outbox would move on.

A run's steps are recorded with it. But the first release left them to the broker, and its workers
still do; and a process without the pipeline cannot know its queue.
"""

import logging
from collections.abc import Callable

from ....models import outbox_writes
from ....models.pipelines import runs
from ....models.postgres.database import Database
from ..pipeline import Pipeline
from ..registry import Registry
from .dispatch import Dispatch

logger = logging.getLogger("onceproof")

_AT_ONCE = 200


class StrandedRuns:
    """Each worker mends the pipelines that it knows, since only they can run them."""

    def __init__(
        self,
        database: Database,
        registry: Registry,
        dispatch: Dispatch,
        queue_of: Callable[[Pipeline], str],
        ttl: float,
    ) -> None:
        self._database, self._registry, self._dispatch = database, registry, dispatch
        self._queue_of, self._ttl = queue_of, ttl

    def run_once(self) -> bool:
        """True if there may be more."""
        pipelines = self._registry.all()
        if not pipelines:
            return False
        queues = {name: self._queue_of(each) for name, each in pipelines.items() if each.queue}
        misrouted = runs.misrouted(self._database, queues, self._ttl, _AT_ONCE) if queues else []
        for key, queue in misrouted:
            outbox_writes.reroute(self._database, key, queue)
        stranded = runs.stranded(self._database, list(pipelines), self._ttl, _AT_ONCE)
        for run, todo in stranded:
            with self._database.atomic() as transaction:
                if runs.note_resent(transaction, run, self._ttl):
                    logger.info("Sending run %s of the todo %r again.", run.id, todo.key)
                    self._dispatch.send(transaction, todo, run)
        return _AT_ONCE in (len(stranded), len(misrouted))
