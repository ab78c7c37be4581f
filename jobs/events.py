"""Reading the event log, and handing events to their subscribers."""

import logging
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from ..models import events, subscriptions
from ..models.postgres.database import Database
from ..models.postgres.statement import Executor
from ..models.subscriptions import Standing, Subscription
from .base.text import describe
from .base.waiting import page_size
from .definitions.keys import stored_key
from .errors import InvalidCall, KeyConflict
from .outbox.enqueue import Enqueuer, Submission
from .snapshots import Event, as_plain_data, event_of

logger = logging.getLogger("onceproof")

_NUMBERED_AT_ONCE = 5_000
_SEARCHED_AT_ONCE = 1_000
# For a subscription whose workers may only be down.
_LONGEST_ABSENCE = timedelta(days=7)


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
        self.knows = knows

    def declare(self, type_: str, task: str) -> None:
        self.declared.add((type_, task))
        self._database.when_in_use(lambda: self.store(type_, task, in_worker_code=False))

    def run_once(self) -> bool:
        has_more = self._log.number()
        for subscription in subscriptions.behind(self._database):
            if self.serves(subscription):
                has_more |= self._serve(subscription)
        return has_more

    def serves(self, it: Subscription | Standing) -> bool:
        """One that is in no worker's code is served by every worker that has its task."""
        return (it.type, it.task) in self.declared or (
            not it.in_worker_code and self.knows(it.task)
        )

    def store(self, type_: str, task: str, *, in_worker_code: bool) -> None:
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


class Upkeep:
    """One worker's chore: holds the subscriptions in its code, and ends those that were taken out.

    Only a live worker that lacks one can end it, so a fleet that is down loses nothing. It must
    first watch for `patience` seconds, without a break, that nobody holds or serves it.
    """

    def __init__(
        self, database: Database, subscribers: Subscribers, app: str, patience: float
    ) -> None:
        self._database, self._subscribers = database, subscribers
        self._app, self._patience = app, patience
        self._started_at: datetime | None = None
        self._held: list[tuple[str, str]] = []
        self._watched: dict[tuple[object, ...], datetime] = {}
        self._looked_at = 0.0

    def run_once(self) -> None:
        if self._started_at is None:
            self._held = list(self._subscribers.declared)
            self._started_at = subscriptions.clock(self._database)
        if self._held:
            subscriptions.hold(self._database, self._held, self._app, self._started_at)
        standings = subscriptions.standings(self._database)
        stored = {(each.type, each.task) for each in standings if each.in_worker_code}
        for type_, task in set(self._held) - stored:
            self._subscribers.store(type_, task, in_worker_code=True)

        # What kept this worker from looking may have kept the others from their work.
        before = self._watched if time.monotonic() - self._looked_at < self._patience / 2 else {}
        self._watched, self._looked_at = {}, time.monotonic()
        for each in standings:
            if self._seems_taken_out(each, self._started_at):
                signs_of_life = (each.type, each.task, each.position, each.seen_at)
                since = self._watched[signs_of_life] = before.get(signs_of_life, each.now)
                if (each.now - since).total_seconds() >= self._patience:
                    self._end(each)

    def _seems_taken_out(self, it: Standing, started_at: datetime) -> bool:
        if self._subscribers.serves(it):
            return False
        knows = self._subscribers.knows(it.task)
        is_abandoned = it.behind_since is not None and it.now - it.behind_since > _LONGEST_ABSENCE
        if it.started_at is None:
            # Workers that do not say what they hold show only in the events that they serve.
            return is_abandoned or (knows and it.behind_since is not None)
        if it.app != self._app:
            return is_abandoned and knows
        # A worker that is older than the last holder may have the code of before it was put in.
        return is_abandoned or started_at > it.started_at

    def _end(self, it: Standing) -> None:
        if subscriptions.end(self._database, it, self._app):
            logger.warning(
                "The subscription of %s to %s has ended, because no worker has it any more.",
                it.task,
                it.type,
            )
