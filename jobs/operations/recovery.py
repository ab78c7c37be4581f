"""Ending the attempts of workers that have died."""

import logging
from dataclasses import replace
from datetime import datetime

from ...models import operations, outbox
from ...models.database import Database
from ...models.states import FINAL_STATES, State
from ..errors import Unavailable
from . import endings, moves
from .leases import Lease, Leases
from .policy import stored_policy
from .withdrawal import withdraw

logger = logging.getLogger("onceproof")

_MOST_AT_ONCE = 5_000


class Recovery:
    def __init__(self, database: Database, leases: Leases) -> None:
        self._database = database
        self._leases = leases
        self._missing_since: dict[Lease, datetime] = {}

    def run_once(self) -> int:
        """Gives up attempts that have been silent in Postgres and in Redis. Returns how many.

        A lease that is missing may only have been flushed, so it must stay missing for a whole
        `lease_ttl` during which this process could see both servers.
        """
        watched, self._missing_since = self._missing_since, {}
        silent = operations.silent_attempts(self._database, _MOST_AT_ONCE)
        if not silent:
            return 0
        held = self._leases.are_held([(key, token) for key, token, _ in silent])
        missing_since = {
            (key, token): watched.get((key, token), now)
            for (key, token, now), is_held in zip(silent, held, strict=True)
            if not is_held
        }
        now = silent[0][2]
        given_up = sum(
            self._give_up(lease)
            for lease, since in missing_since.items()
            if (now - since).total_seconds() >= self._leases.ttl
        )
        self._missing_since = missing_since
        return given_up

    def after_death(self, token: str, reason: str) -> None:
        """For a pool process that is known to be gone: there is no need to wait for its silence."""
        while records := operations.claimed_with(self._database, token):
            for record in records:
                moves.end_attempt(self._database, record, endings.lost(reason))
            try:
                self._leases.release([(record.key, token) for record in records])
            except Unavailable:
                logger.debug("The leases of a dead process will lapse by themselves.")

    def revoke(self, task_ids: list[str]) -> None:
        """Celery keeps a revoke in memory only, and a message may wait here for much longer."""
        for key, task_id in outbox.with_task_ids(self._database, task_ids):
            record = operations.read(self._database, key) if key else None
            if record is None:
                outbox.drop_plain(self._database, task_id)
            elif record.task_id == task_id:
                withdraw(self._database, record.key, State.CANCELLED, "celery")
            else:
                outbox.clear(self._database, [(record.key, task_id)])

    def refuse(self, key: str, task_id: str, reason: str) -> None:
        """Ends an operation whose message can never be run."""
        record = operations.read(self._database, key)
        if record and record.task_id == task_id and record.state is State.PENDING:
            stop = endings.stopped(record.in_doubt, stored_policy(record.policy), reason)
            record = moves.move(self._database, record, replace(stop, delay=None), in_hand=True)
        if record and record.task_id == task_id and record.state not in FINAL_STATES:
            outbox.keep(self._database, record)
        else:
            outbox.clear(self._database, [(key, task_id)])

    def _give_up(self, lease: Lease) -> bool:
        key, token = lease
        try:
            record = operations.read(self._database, key)
            if record is None or record.state is not State.RUNNING or record.claim != token:
                return False
            silence = endings.lost("its worker went silent")
            ended = moves.end_attempt(self._database, record, silence, if_silent=True)
        except Unavailable:
            raise
        except Exception:
            logger.exception("Could not recover %r; the others go on.", key)
            return False
        if ended:
            logger.warning(
                "Attempt %d of %r was lost. It is now %s.", ended.attempt, key, ended.state
            )
        return ended is not None
