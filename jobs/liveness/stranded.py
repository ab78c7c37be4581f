"""A sweeper's chore: gives a new message to each live operation that has lost its own."""

import logging

from ...models import outbox, outbox_writes
from ...models.liveness import chores
from ...models.outbox import Place
from ...models.postgres.database import Database
from ..base.phrases import counted, listed

logger = logging.getLogger("onceproof")

_LOOKED_AT_ONCE = 10_000
_MENDED_AT_ONCE = 100  # each may have a large call to copy


class Stranded:
    """One worker at a time goes through the waiting operations, a page in each period."""

    def __init__(self, database: Database, worker: str, period: float) -> None:
        self._database = database
        self._worker = worker
        self._period = period
        self._place: Place | None = None
        self._found: list[str] = []

    def run_once(self) -> bool:
        """True if it has found more than it has mended."""
        if not self._found and self._has_turn():
            self._found, self._place = outbox.stranded_after(
                self._database, self._place, _LOOKED_AT_ONCE
            )
        keys, self._found = self._found[:_MENDED_AT_ONCE], self._found[_MENDED_AT_ONCE:]
        if keys and (mended := outbox_writes.restore(self._database, keys)):
            logger.warning(
                "Made a new message for %s that had none: %s",
                counted(len(mended), "operation"),
                listed([repr(key) for key in mended]),
            )
        return bool(self._found)

    def _has_turn(self) -> bool:
        """Whoever is under way renews its turn, so that no other worker begins meanwhile."""
        is_under_way = self._place is not None
        wait = 0.0 if is_under_way else 1.5 * self._period
        return chores.take_turn(self._database, "stranded", self._worker, wait) or is_under_way
