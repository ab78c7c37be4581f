"""Reading the event log, and handing events to their subscribers."""

import logging
from collections.abc import Callable
from typing import Any

from ..models import events, subscriptions
from ..models.postgres.database import Database
from ..models.postgres.statement import Executor
from ..models.subscriptions import Subscription
from .base.text import describe
from .base.waiting import page_size
from .definitions.keys import stored_key
from .errors import InvalidCall, KeyConflict
from .outbox.enqueue import Enqueuer, Submission
from .snapshots import Event, as_plain_data, event_of

logger = logging.getLogger("onceproof")

_NUMBERED_AT_ONCE = 5_000
_SEARCHED_AT_ONCE = 1_000


class EventLog:
    def __init__(self, database: Database, max_page: int) -> None:
        self._database = database
        self._max_page = max_page

    def list(self, since: int | str | None, limit: int, key: str | None) -> list[Event]:
        cursor = _cursor(since)
        limit = page_size(limit, self._max_page)
        key = None if key is None else stored_key(key)
        while True:
            has_more = self.number()
            rows = events.after(self._database, cursor, limit, key)
            if len(rows) == limit or not has_more:
                return [event_of(row) for row in rows]

    def number(self) -> bool:
        """Gives cursors to events that have committed. True if more are waiting."""
        return events.number(self._database, _NUMBERED_AT_ONCE) == _NUMBERED_AT_ONCE

    def latest_cursor(self) -> int:
        while self.number():
            pass
        return events.latest_cursor(self._database)


def _cursor(since: object) -> int:
    if since is None:
        return 0
    if isinstance(since, str) and since.isascii() and since.isdigit() and len(since) < 19:
        return int(since)
    if type(since) is not int or not 0 <= since < events.PROVISIONAL:
        raise InvalidCall(f"`since` must be the cursor of an event, not {since!r}.")
    return since


class Subscribers:
    """Each event becomes an operation, in the transaction that moves its subscriber's cursor."""

    def __init__(
        self,
        database: Database,
        log: EventLog,
        enqueuer: Enqueuer,
        submission: Callable[[str, dict[str, Any]], Submission],
        knows: Callable[[str], bool],
    ) -> None:
        """`submission` makes the call of a task, given by name, for an event."""
        self.declared: set[tuple[str, str]] = set()
        self._database = database
        self._log = log
        self._enqueuer = enqueuer
        self._submission = submission
        self._knows = knows
        self._is_in_worker = False

    def declare(self, type_: str, task: str) -> None:
        self.declared.add((type_, task))
        self._database.when_in_use(lambda: self._store(type_, task, in_worker_code=False))

    def run_once(self) -> bool:
        """A subscription in the workers' code ends when it is taken out of it. One that was made
        elsewhere is served by every worker that has its task.
        """
        if not self._is_in_worker:
            for type_, task in self.declared.copy():
                self._store(type_, task, in_worker_code=True)
            self._is_in_worker = True
        has_more = self._log.number()
        for subscription in subscriptions.behind(self._database):
            if (subscription.type, subscription.task) in self.declared or (
                not subscription.in_worker_code and self._knows(subscription.task)
            ):
                has_more |= self._serve(subscription)
        return has_more

    def _store(self, type_: str, task: str, *, in_worker_code: bool) -> None:
        start = self._log.latest_cursor()
        subscriptions.add(self._database, Subscription(type_, task, start, in_worker_code))

    def _serve(self, subscription: Subscription) -> bool:
        with self._database.atomic() as transaction:
            position = subscriptions.lock(transaction, subscription)
            if position is None:
                return False
            rows, end = events.of_type(transaction, subscription.type, position, _SEARCHED_AT_ONCE)
            found = [event_of(row) for row in rows]
            own = subscriptions.subscribers_own(transaction, [event.key for event in found])
            for event in found:
                if event.key not in own or event.type.startswith(("todo.", "run.")):
                    self._deliver(transaction, subscription.task, event)
            subscriptions.advance(transaction, subscription, end)
        return end - position >= _SEARCHED_AT_ONCE

    def _deliver(self, executor: Executor, task: str, event: Event) -> None:
        try:
            self._enqueuer.enqueue(executor, self._submission(task, as_plain_data(event)))
        except (InvalidCall, KeyConflict) as error:
            # Trying again cannot help, and would hold up every later event.
            logger.error("%s cannot take event %d: %s", task, event.cursor, describe(error))
