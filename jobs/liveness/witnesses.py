"""Notices that Postgres has gone back in time, as after a restore or an asynchronous failover.

A process remembers the latest claim of an effect that must not repeat, and shares it through Redis.
Its next such claim is made only if Postgres still has that one.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress

from ...models.flow import restores
from ...models.flow.restores import Fate, Witness
from ...models.operations import Record
from ...models.postgres.database import Database
from ..definitions.task import Definition
from ..errors import Unavailable
from .leases import Leases

logger = logging.getLogger("onceproof")


def refuse_while_restoring(database: Database) -> None:
    """For whoever is about to conclude something from a row that is missing."""
    if restores.is_under_way(database):
        raise Unavailable(
            "Onceproof's tables lack their triggers, so a restore is under way. Let it finish."
        )


class Witnesses:
    """Belongs to one process."""

    def __init__(
        self, database: Database, leases: Leases, definition_of: Callable[[str], Definition | None]
    ) -> None:
        self.latest: Witness | None = None
        self._database = database
        self._leases = leases
        self._definition_of = definition_of
        self._shared: Witness | None = None
        self._installation = database.verify()
        with suppress(Unavailable):
            self.share()

    def note(self, claimed: Record) -> None:
        self.latest = Witness(claimed.key, claimed.attempt, claimed.now.timestamp())

    def share(self) -> None:
        """Tells the others of its own, or else takes theirs, which may be newer."""
        latest, name = self.latest, self._installation
        if latest is not None and latest is not self._shared:
            self._leases.remember(name, json.dumps(latest))
            self._shared = latest
        elif text := self._leases.recall(name):
            theirs = Witness(*json.loads(text))
            if latest is self.latest and (latest is None or theirs.at > latest.at):
                self.latest = self._shared = theirs
        else:  # Redis has lost it, and the next process to start would know of none
            self._shared = None

    def check(self) -> Witness | None:
        """Holds what could be applied again, if the latest claim is gone. Else returns that."""
        if (latest := self.latest) is None:
            return None
        fate = restores.fate(self._database, latest)
        if fate is Fate.LOST:
            self._hold(latest)
        return latest if fate is Fate.STANDS else None

    def _hold(self, latest: Witness) -> None:
        refuse_while_restoring(self._database)
        tasks = {
            task: self._definition_of(task) for task in restores.tasks_under_way(self._database)
        }
        held = {it.name if it else task for task, it in tasks.items() if not (it and it.may_repeat)}
        restores.hold(self._database, sorted(held))
        logger.error(
            "Postgres has gone back in time: it has lost attempt %d of %r. What it has as waiting "
            "may have been applied, so that is held until each task is resumed: %s",
            latest.attempt,
            latest.key,
            ", ".join(sorted(held)) or "none",
        )
