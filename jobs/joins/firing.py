"""Calls each join's handler once, in the transaction that marks it as called."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...models import joins
from ...models.joins import Join
from ...models.postgres.statement import Executor
from ..base.text import describe
from .rules import Call, call_for

logger = logging.getLogger("onceproof")

_FOLD = 5000
_BATCH = 100
_RETRY_AFTER = 5.0
# While members end, one worker looks this often, and spares their commits a notification.
_SHORTEST_PAUSE = 0.015
_WATCH_FOR = 0.05
_POLL = 0.4
_POLL_WHILE_LISTENING = 60.0  # the sweeper's chore finds what no notification announced


class Handler(NamedTuple):
    """Each function gets the transaction, the join and its payload. If it raises, nothing is
    kept, and it is called again later.
    """

    # Returns the key of the operation that it recorded, if there is one.
    fire: Callable[[Executor, Join, str | None], str | None]
    # With this, `fire` waits for all to succeed, and this is called when one has ended otherwise.
    fail: Callable[[Executor, Join, str | None], None] | None = None
    # Holds `fire` back while it is false. It is asked again when a member changes.
    is_ready: Callable[[Executor, Join], bool] = lambda *_: True


class Firing:
    def __init__(self, database: Executor, handlers: Mapping[str, Handler]) -> None:
        self._database = database
        self._handlers = handlers
        self._busy_at = float("-inf")

    def run_once(self, watch: float = 0.0) -> bool:
        """Whether it did anything, so that there may be more."""
        folded, is_any_due = joins.fold(self._database, _FOLD, watch)
        if not (folded or is_any_due):
            return False
        due = joins.due(self._database, list(self._handlers), _BATCH)
        looked_at = {}
        for join in due:
            if self._call_for(join) is None or self._try(join):
                looked_at[join.id] = join.revision
        if looked_at:
            joins.look_again(self._database, looked_at, None)
        return bool(folded or looked_at)

    def watch(self, is_listening: bool) -> float:
        """One pass of a loop that a notification wakes. Returns the seconds until the next."""
        if self.run_once(_WATCH_FOR):
            self._busy_at = time.monotonic()
        pause = max((time.monotonic() - self._busy_at) / 2, _SHORTEST_PAUSE)
        if pause < _POLL:
            return pause
        return _POLL_WHILE_LISTENING if is_listening else _POLL

    def _call_for(self, join: Join) -> Call | None:
        return call_for(join, needs_success=self._handlers[join.kind].fail is not None)

    def _try(self, join: Join) -> bool:
        """False if it stays due. One whose handler fails does not hold the others up."""
        try:
            with self._database.atomic() as transaction:
                if is_ours := joins.try_lock(transaction, join.id):
                    self._call(transaction, join.id)
        except Exception as error:
            joins.look_again(self._database, {join.id: join.revision}, _RETRY_AFTER)
            logger.error(
                "What follows %r could not be recorded, and will be tried again: %s",
                join.id,
                describe(error),
            )
            return False
        return is_ours

    def _call(self, transaction: Executor, join_id: str) -> None:
        join = joins.read(transaction, join_id)
        if join is None or (call := self._call_for(join)) is None:
            return
        handler, payload = self._handlers[join.kind], joins.payload_of(transaction, join_id)
        if call is Call.FIRE:
            if handler.is_ready(transaction, join):
                joins.mark_fired(transaction, join_id, handler.fire(transaction, join, payload))
        elif handler.fail:
            handler.fail(transaction, join, payload)
            joins.mark_failed(transaction, join_id)
