"""What the command line, Flower and the metrics show. Nothing here writes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any

from ...models import joins, operations, outbox, reviews
from ...models.admin import counts, groups, search, stuck
from ...models.admin.counts import Cause, Count
from ...models.admin.search import Criteria
from ...models.admin.stuck import Stuck
from ...models.liveness import served_queues
from ...models.outbox import Obstacle
from ...models.postgres.database import Database
from ...models.reviews import ReviewRecord
from ...models.slices import SMALL_BYTES
from ...models.states import State
from ..base.codec import OMITTED, Receipts
from ..base.sizes import surely_exceeds
from ..base.text import storable
from ..base.waiting import page_size
from ..definitions.keys import stored_key
from ..errors import InvalidCall, NotFound
from ..groups import group_key
from ..reviews import subject_of
from ..snapshots import LEFT_OUT, Attempt, Group, Operation, group_of, listed, snapshot
from . import attempts, holds, reasons, trends, workflows
from .choices import Case, cases
from .history import History, tell
from .holds import Holds
from .secret_arguments import SecretArguments
from .trends import Trends

__all__ = ["REVIEW_STATES", "Cause", "Count", "Criteria", "Obstacle", "Overview", "Status", "Stuck"]

REVIEW_STATES = ("open", "approved", "denied", "superseded", "expired")
NEED_A_PERSON = (State.OUTCOME_UNKNOWN, State.AWAITING_REVIEW, State.FAILED)
_LARGEST_LISTED = 16 * 2**20
_MOST_ATTEMPTS_TOLD, _MOST_STEPS_TOLD = 50, 10
_LONGEST_SEARCH = 1_000  # longer than any key


@dataclass(frozen=True, kw_only=True)
class Status:
    """Ages are in seconds, and None when there is no such thing."""

    at: datetime
    operations: dict[str, Count]
    waiting: dict[str, Count]  # the workflows and steps among the pending, which are no backlog
    outbox: dict[str, Count]
    open_reviews: int
    oldest_due: float | None  # how long a message has waited for a relay
    oldest_sent: float | None  # how long one has waited for a worker, in the broker or behind it
    relay_seen: float | None
    relay_worker: str | None
    relay_is_live: bool
    stuck: list[Stuck]  # the commonest first
    held: Holds


class Overview:
    def __init__(
        self,
        database: Database,
        receipts: Receipts,
        max_page: int,
        lease_ttl: float,
        secrets: SecretArguments,
    ) -> None:
        self._secrets = secrets
        self._database = database
        self._receipts = receipts
        self._max_page = max_page
        self._longest_silence = reasons.longest_silence(lease_ttl)

    def status(self, *, exactly: bool = False) -> Status:
        """Large counts are estimates, unless asked for `exactly`, which reads every row."""
        ages = counts.ages(self._database)
        by_state = counts.operations_by_state(self._database, exactly=exactly)
        return Status(
            at=ages.now,
            operations=by_state,
            waiting=counts.waiting(self._database, by_state[State.PENDING]),
            outbox=counts.messages_by_state(self._database, exactly=exactly),
            open_reviews=counts.open_reviews(self._database),
            oldest_due=ages.oldest_due,
            oldest_sent=ages.oldest_sent,
            relay_seen=ages.relay_seen,
            relay_worker=ages.relay_worker,
            relay_is_live=ages.relay_seen is not None and ages.relay_seen < self._longest_silence,
            stuck=self.stuck(everything=exactly),
            held=holds.find(self._database),
        )

    def stuck(self, *, everything: bool) -> list[Stuck]:
        """Of a large backlog, only the oldest and the newest, unless asked for `everything`."""
        return stuck.find(self._database, self._longest_silence, everything=everything)

    def due_work(self) -> dict[str | None, int]:
        return outbox.due_work(self._database)

    def served_queues(self) -> set[str]:
        return served_queues.served(self._database, self._longest_silence)

    def causes(self, state: State = State.OUTCOME_UNKNOWN, limit: int = 10) -> list[Cause]:
        """Unknown or failed operations, grouped by task and type of error."""
        return counts.causes(self._database, state, limit)

    def find(
        self, criteria: Criteria, limit: int = 100, after: str | None = None
    ) -> list[Operation]:
        """Newest first; with a prefix, by key. `after` is the last key of the page before.

        Large arguments and results are left out. `in_full` adds them.
        """
        limit = page_size(limit, self._max_page)
        if after is not None and operations.read(self._database, stored_key(after)) is None:
            raise NotFound(f"No operation has the key {after!r}, so no page follows it.")
        if criteria.group is not None:
            self.group(criteria.group)
        found = search.matching(self._database, _checked(criteria), limit, after)
        why = reasons.waits_for(self._database, [it.record for it in found], self._longest_silence)
        page = [
            _showable(replace(listed(it, self._receipts), waits_for=why.get(it.record.key)))
            for it in found
        ]
        return [
            self._hidden(each, record.parent) if record.parent and each.result else shown
            for (record, *_), each, shown in zip(found, page, self._secrets.hide(page), strict=True)
        ]

    def count(self, criteria: Criteria) -> Count:
        """Up to as many as one page can hold, and so one change in bulk."""
        found = len(search.matching(self._database, _checked(criteria), self._max_page + 1, None))
        return Count(min(found, self._max_page), is_exact=found <= self._max_page)

    def _hidden(self, operation: Operation, parent: str | None) -> Operation:
        """A step's result may repeat a secret among its parent's arguments."""
        record = operations.read(self._database, parent) if parent else None
        return self._secrets.hide([operation], record and snapshot(record, self._receipts))[0]

    def in_full(self, found: Iterable[Operation]) -> Iterator[Operation]:
        """One at a time, with what a list has left out."""
        for each in found:
            if LEFT_OUT in (each.kwargs, each.result) and (
                record := operations.read(self._database, each.key)
            ):
                whole = self._hidden(_showable(snapshot(record, self._receipts)), record.parent)
                result = whole.result if each.result == LEFT_OUT else each.result
                yield replace(each, args=whole.args, kwargs=whole.kwargs, result=result)
            else:
                yield each

    def find_all(self, criteria: Criteria, at_once: int | None = None) -> Iterator[Operation]:
        size = min(at_once or self._max_page, self._max_page)
        page = self.find(criteria, size)
        while page:
            yield from page
            page = self.find(criteria, size, page[-1].key) if len(page) == size else []

    def group(self, key: str) -> Group:
        if join := joins.read(self._database, joins.id_of_group(group_key(key))):
            return group_of(join)
        raise NotFound(f"No group has the key {key!r}.")

    def groups(
        self, limit: int = 100, after: str | None = None, *, unfinished: bool = False
    ) -> list[Group]:
        """Newest first. `after` is the last key of the page before."""
        limit, after = page_size(limit, self._max_page), after and self.group(after).key
        found = groups.newest(self._database, limit, after or None, unfinished=unfinished)
        return [group_of(join) for join in found]

    def needing_a_person(self, group: Group, each: int) -> list[Operation]:
        """The newest few members in each state that waits for a decision."""
        return [
            member
            for state in NEED_A_PERSON
            if group.counts[state]
            for member in self.find(
                Criteria(group=group.key, state=state, with_steps=False), min(each, self._max_page)
            )
        ]

    def task_names(self) -> list[str]:
        return search.task_names(self._database)

    def keys_of_task_id(self, task_id: str) -> list[str]:
        """Of the operations whose first call has this Celery id."""
        found = self.find_all(Criteria(text=task_id, with_steps=False))
        return [each.key for each in found if each.task_id == task_id]

    def search(self, text: str, limit: int = 100) -> list[Operation]:
        """The one with this key; then what `Criteria.text` finds; then keys that begin with it."""
        if not (text := text.strip()) or len(text) > _LONGEST_SEARCH:
            return []
        by_prefix = list(islice(self.find_all(Criteria(prefix=text), limit), limit))
        exact = [each for each in by_prefix[:1] if each.key == text]
        found = (*exact, *islice(self.find_all(Criteria(text=text), limit), limit), *by_prefix)
        return list({each.key: each for each in found}.values())[:limit]

    def attempts(self, key: str, most: int = _MOST_ATTEMPTS_TOLD) -> list[Attempt]:
        record = next(search.outlines_of(self._database, [stored_key(key)]), None)
        if record is None:
            raise NotFound(f"No operation has the key {key!r}.")
        return attempts.of(self._database, record, most)

    def attempts_with_steps(self, history: History) -> list[tuple[str, Attempt]]:
        """Its own, and those of its steps that did not simply succeed, by key and by time."""
        troubled = [
            step.key
            for step in history.steps
            if step.state is not State.SUCCEEDED or step.attempt > 1 or step.maybe_applied
        ]
        keys = [history.operation.key, *troubled[-_MOST_STEPS_TOLD:]]
        found = [
            (record.key, it)
            for record in search.outlines_of(self._database, keys)
            for it in attempts.of(self._database, record, _MOST_ATTEMPTS_TOLD)
        ]
        return sorted(found, key=lambda each: each[1].started_at)

    def trends(self, window: str = "hour", task: str | None = None) -> Trends:
        return trends.read(self._database, window, task and storable(task))

    def history(self, key: str) -> History:
        told = tell(self._database, self._receipts, self._secrets, key, self._longest_silence)
        workflow = told.workflow and replace(
            told.workflow,
            entries=[replace(it, data=_showable_value(it.data)) for it in told.workflow.entries],
        )
        steps = list(map(_showable, told.steps))
        return replace(told, operation=_showable(told.operation), steps=steps, workflow=workflow)

    def data_in_full(self, key: str, entry: workflows.Entry) -> Any:
        """A signal's data, also if a history has left it out."""
        if entry.data != LEFT_OUT or not (record := operations.read(self._database, key)):
            return entry.data
        data = self._receipts.unpack(*search.signal_data(self._database, key, entry.name))
        return _showable_value(self._secrets.hide_in([data], snapshot(record, self._receipts))[0])

    def cases(self, found: Iterable[Operation]) -> Iterator[Case]:
        return cases(self._database, (each.key for each in found))

    def reviews(
        self, state: str | None = "open", limit: int = 100, after: str | None = None
    ) -> list[ReviewRecord]:
        """Open ones come oldest first, others newest first. `after` is `KEY@VERSION`.

        Long subjects are cut. `reviews_in_full` makes them whole.
        """
        if state is not None and state not in REVIEW_STATES:
            raise InvalidCall(f"{state!r} is not a state. They are: {', '.join(REVIEW_STATES)}.")
        place = None
        if after is not None:
            key, _, version = after.rpartition("@")
            history = self.review_history(key) if key else []
            if version not in [str(each.version) for each in history]:
                raise NotFound(f"No review is {after!r}. Give the last one as KEY@VERSION.")
            place = key, int(version)
        found = search.reviews_in(self._database, state, page_size(limit, self._max_page), place)
        return [_cut(each) if len(each.subject) >= SMALL_BYTES else each for each in found]

    def reviews_in_full(self, found: Iterable[ReviewRecord]) -> Iterator[ReviewRecord]:
        for each in found:
            may_be_cut = len(each.subject) >= SMALL_BYTES
            whole = reviews.read(self._database, each.key, each.version) if may_be_cut else None
            yield each._replace(subject=(whole or each).subject)

    def review_history(self, key: str) -> list[ReviewRecord]:
        """Every version, oldest first."""
        return reviews.history(self._database, stored_key(key))


def _cut(review: ReviewRecord) -> ReviewRecord:
    """Masked first, since a secret that is cut in two may not be recognised."""
    return review._replace(subject=subject_of(review)[:SMALL_BYTES])


def _showable(operation: Operation) -> Operation:
    """A value that holds itself, or an endless integer, would break the whole page."""
    if reason := _why_not_shown(operation.args, operation.kwargs):
        operation = replace(operation, args=[], kwargs={OMITTED: reason})
    return replace(operation, result=_showable_value(operation.result))


def _showable_value(value: Any) -> Any:
    reason = None if value is None else _why_not_shown(value)
    return {OMITTED: reason} if reason else value


def _why_not_shown(*values: object) -> str | None:
    try:
        is_too_large = surely_exceeds(values, _LARGEST_LISTED, "it")
    except InvalidCall:
        return "it is nested too deep to be shown, or holds too long an integer"
    return "it is too large to be shown" if is_too_large else None


def _searched(text: str) -> str:
    """Tickets and mails write an order's number as #58213."""
    return storable(re.sub("^#(?=[0-9])", "", text.strip()) or text)[:_LONGEST_SEARCH]


def _checked(criteria: Criteria) -> Criteria:
    if criteria.state is not None and criteria.state not in list(State):
        raise InvalidCall(f"{criteria.state!r} is not a state. They are: {', '.join(State)}.")
    return replace(
        criteria,
        state=criteria.state and State(criteria.state),
        task=criteria.task and storable(criteria.task),
        prefix=criteria.prefix and storable(criteria.prefix),
        error=criteria.error and storable(criteria.error),
        error_type=criteria.error_type and storable(criteria.error_type),
        text=criteria.text and _searched(criteria.text),
        without_stand_ins=criteria.state == State.OUTCOME_UNKNOWN and criteria.with_steps,
        since=criteria.since and criteria.since.astimezone(),
        until=criteria.until and criteria.until.astimezone(),
    )
