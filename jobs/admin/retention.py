"""`forget` and `prune`. Both leave each key, fingerprint and state, so no duplicate can run.

Of a todo they also leave its verdicts and hashes.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Protocol

from ...models import events, joins, operations, outbox_writes
from ...models.admin import erasure, join_erasure, search, spared_events, todo_erasure
from ...models.admin.spared_events import Entry
from ...models.liveness import chores
from ...models.operations import Record
from ...models.outbox import Message, MessageState
from ...models.pipelines import todos
from ...models.pipelines.todos import TodoRecord
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base.codec import omitted
from ..base.sweeper import Chore
from ..base.text import person
from ..base.waiting import wait_for
from ..errors import InvalidCall, StaleDecision, Unavailable
from ..pipelines.todos import existing
from ..pipelines.values import TodoState

FORGOTTEN = "it was forgotten"
PRUNED = "it was pruned"

_BATCH = 500
_LONGEST_PAUSE = 60.0
# A worker stores its result in Celery's backend a moment after the receipt.
_TIME_TO_ANSWER = 3.0


class Copies(Protocol):
    """What Celery holds of a call."""

    def without_arguments(self, message: Message) -> Message: ...

    def erase_results(self, key: str, task_ids: list[str], state: str) -> None: ...


class Forecast(NamedTuple):
    cutoff: datetime
    operations: dict[str, int]  # by state
    events: int  # at most
    todos: int  # at most
    joins: int


class Retention:
    def __init__(self, database: Database, copies: Copies) -> None:
        self._database = database
        self._copies = copies

    def forget(self, executor: Executor, record: Record, by: str | None) -> None:
        """Safe to repeat, which is the way on if the result backend was out of reach."""
        if record.parent is not None:
            raise InvalidCall(f"{record.key!r} is a step. Forget its parent, {record.parent!r}.")
        data = {"task": record.task, "by": None if by is None else person(by)}
        if record.is_concluded:
            self._let_worker_answer(executor, record)
        with executor.atomic() as transaction:
            standing = erasure.lock(transaction, record.key)
            if standing.is_pipeline_step:
                raise InvalidCall(
                    f"{record.key!r} is part of a todo's evidence. "
                    "Erase the whole todo, with `todos forget`."
                )
            if not standing.has_ended:
                raise StaleDecision(
                    f"{record.key!r} has not ended, and still needs its arguments. "
                    "Cancel or settle it, then forget it."
                )
            if not _release(transaction, record.key):
                raise StaleDecision(
                    f"{record.key!r} is a member of a chord whose body still needs its result. "
                    "Let the chord end, or cancel one of its other members, then forget it."
                )
            erased = self._erase(transaction, record.key)
            if record.arguments is not None:
                events.append(transaction, "operation.forgotten", record.key, data)
        self._erase_results(executor, erased)

    def forget_todo(self, executor: Executor, key: str, by: str | None) -> None:
        """With its follow-ups, which hold the same request. Safe to repeat, like `forget`."""
        by = None if by is None else person(by)
        for todo in _with_follow_ups(executor, key):
            self._let_steps_answer(executor, todo)
        erased: list[Record] = []
        with executor.atomic() as transaction:
            for todo in _with_follow_ups(transaction, key, lock=True):
                if todo.state == TodoState.OPEN:
                    todos.move(transaction, todo, TodoState.CANCELLED.value, {"by": by})
                steps = _ended_steps(transaction, todo)
                erased += self._erase_todo(transaction, todo, steps, FORGOTTEN, by)
                if todo.erased_at is None:
                    data = {"pipeline": todo.pipeline, "by": by}
                    events.append(transaction, "todo.forgotten", todo.key, data)
        self._erase_results(executor, erased)

    def forecast(self, age: float, *, drop_keys: bool) -> Forecast:
        cutoff = erasure.cutoff(self._database, age)
        found = erasure.count_prunable(self._database, cutoff, also_erased=drop_keys)
        old_events = erasure.count_old_events(self._database, cutoff)
        old_todos = todo_erasure.count_old(self._database, cutoff)
        old_joins = join_erasure.count_old(self._database, cutoff, to_drop=drop_keys)
        return Forecast(cutoff, found, old_events, old_todos, old_joins)

    def prune(self, cutoff: datetime) -> Iterator[Counter[str]]:
        """One short transaction at each step, which yields what it did."""
        while erased := join_erasure.erase_old(self._database, cutoff, _BATCH):
            yield Counter(joins=erased)
        yield from self._prune_operations(cutoff)
        yield from self._prune_todos(cutoff)

    def _prune_operations(self, cutoff: datetime) -> Iterator[Counter[str]]:
        """Every ending is in the log and leaves it with its payload, so the log's oldest events
        lead to all that is left to do, however many keys are stored.
        """
        while events.number(self._database, _BATCH) == _BATCH:
            yield Counter()
        while (done := self._prune_unread(cutoff)) is not None:
            yield done
        cursor, released = 0, 0
        while True:
            with self._database.atomic() as transaction:
                spared_events.lock(transaction)
                entries = spared_events.to_revisit(transaction, cursor, cutoff, _BATCH)
                done, more = _prune_events(transaction, entries, cutoff)
            if entries:
                cursor, released = entries[-1].position, released + more
                yield done
            elif released:
                cursor, released = 0, 0
            else:
                return

    def _prune_unread(self, cutoff: datetime) -> Counter[str] | None:
        with self._database.atomic() as transaction:
            cursor = spared_events.lock(transaction)
            entries = spared_events.unread(transaction, cursor, cutoff, _BATCH)
            while entries and not entries[-1].is_old:
                entries.pop()
            if not entries:
                return None
            spared_events.advance(transaction, entries[-1].position)
            return _prune_events(transaction, entries, cutoff)[0]

    def _prune_todos(self, cutoff: datetime) -> Iterator[Counter[str]]:
        """One at each step, since its evidence can be large."""
        last = None
        while batch := todo_erasure.old(self._database, cutoff, last, _BATCH):
            last = batch[-1]
            for todo in batch:
                yield Counter(examined=1) + self._prune_todo(todo)

    def _prune_todo(self, todo: TodoRecord) -> Counter[str]:
        steps = todo_erasure.steps(self._database, todo.id)
        if not all(steps.values()):
            return Counter()
        try:
            # First, because no later pass comes back to a todo that is erased in Postgres.
            self._erase_results(self._database, operations.read_many(self._database, list(steps)))
        except Unavailable:
            raise Unavailable(
                "Todos cannot be pruned while Celery's result backend is out of reach. "
                "Prune again when that works."
            ) from None
        with self._database.atomic() as transaction:
            if not todo_erasure.try_lock(transaction, todo.id, list(steps)):
                return Counter()
            logs = todo_erasure.count_logs(transaction, todo.id)
            self._erase_todo(transaction, todo, list(steps), PRUNED, None)
        return Counter(todos=1, logs=logs)

    def drop_keys(self, cutoff: datetime) -> Iterator[Counter[str]]:
        """After this, a duplicate of a dropped key runs as a new operation."""
        yield from self._drop_joins(cutoff)
        position, last = 0, search.ids_around(self._database, cutoff)[1]
        while batch := erasure.keys_after(self._database, position, last, _BATCH):
            position = batch[-1][0]
            with self._database.atomic() as transaction:
                keys = [key for _, key in batch]
                ended = erasure.lock_prunable(transaction, keys, cutoff, to_drop=True)
                erasure.drop(transaction, list(ended))
            yield Counter(keys=len(ended))

    def _drop_joins(self, cutoff: datetime) -> Iterator[Counter[str]]:
        """A join keeps its members' keys for as long as it exists."""
        last = ""
        while batch := join_erasure.droppable(self._database, cutoff, last, _BATCH):
            last = batch[-1]
            for id_ in batch:
                with self._database.atomic() as transaction:
                    is_ours = joins.try_lock(transaction, id_)
                    is_dropped = is_ours and join_erasure.drop(transaction, id_, cutoff)
                yield Counter(dropped_joins=int(is_dropped))

    def chores(self, worker: str, age: float | None) -> list[Chore]:
        """Pruning by itself, one batch between the sweeper's other chores. It drops no key."""
        if age is None:
            return []
        period = min(max(age, 1.0), _LONGEST_PAUSE)
        under_way: Iterator[Counter[str]] = iter(())

        def run_once() -> bool:
            nonlocal under_way
            if next(under_way, None) is not None:
                return True
            if not chores.take_turn(self._database, "prune", worker, period):
                return False
            under_way = self.prune(erasure.cutoff(self._database, age))
            return next(under_way, None) is not None

        return [Chore("prune", period, run_once)]

    def _erase(self, executor: Executor, key: str) -> list[Record]:
        """The operation, and those of subscribers that were handed its errors and have ended."""
        erasure.erase(executor, [key], omitted(FORGOTTEN))
        erased = operations.read_many(executor, [key])
        for record in erased:
            if owed := erasure.owed(executor, key, record.task_id):
                outbox_writes.replace(executor, key, self._copies.without_arguments(owed[1]))
        return erased + self._erase_told(executor, erasure.erase_in_events(executor, key))

    def _erase_told(self, executor: Executor, cursors: list[int]) -> list[Record]:
        erased = []
        for told in erasure.subscribers_told(executor, cursors):
            if erasure.lock(executor, told).has_ended and _release(executor, told):
                erased += self._erase(executor, told)
        return erased

    def _erase_todo(
        self, executor: Executor, todo: TodoRecord, steps: list[str], why: str, by: str | None
    ) -> list[Record]:
        """Returns the operations that went with it. A step's message holds only names."""
        asked = f" by {by}" if by else ""
        note = f"Its text, output and diffs are erased: {why}{asked}."
        cursors = todo_erasure.erase(executor, todo, note)
        erasure.erase(executor, steps, omitted(why))
        for step in steps:
            cursors += erasure.erase_in_events(executor, step)
        # Pruning reaches subscribers by their own age.
        told = self._erase_told(executor, cursors) if why == FORGOTTEN else []
        return operations.read_many(executor, steps) + told

    def _erase_results(self, executor: Executor, records: list[Record]) -> None:
        for each in records:
            task_ids = [each.task_id, *erasure.duplicates(executor, each.key)]
            self._copies.erase_results(each.key, task_ids, each.state)

    def _let_steps_answer(self, executor: Executor, todo: TodoRecord) -> None:
        """A todo ends a moment before its validator does."""

        def have_ended() -> bool | None:
            return all(todo_erasure.steps(executor, todo.id).values()) or None

        with suppress(TimeoutError):
            wait_for(have_ended, _TIME_TO_ANSWER, "")
        for record in operations.read_many(executor, list(todo_erasure.steps(executor, todo.id))):
            if record.is_concluded:
                self._let_worker_answer(executor, record)

    def _let_worker_answer(self, executor: Executor, record: Record) -> None:
        def is_answered() -> bool | None:
            owed = erasure.owed(executor, record.key, record.task_id)
            return owed is None or owed[0] not in (MessageState.SENT, MessageState.TAKEN) or None

        left = _TIME_TO_ANSWER - (record.now - record.updated_at).total_seconds()
        if left > 0:
            with suppress(TimeoutError):
                wait_for(is_answered, min(left, _TIME_TO_ANSWER), "")


def _prune_events(
    executor: Executor, entries: list[Entry], cutoff: datetime
) -> tuple[Counter[str], int]:
    """What was done, and how many spared events are to be looked at again."""
    if not entries:
        return Counter(), 0
    old = [entry for entry in entries if entry.is_old]
    ended = erasure.lock_prunable(executor, sorted({entry.owner for entry in old}), cutoff)
    whole = [key for key, has_payload in ended.items() if has_payload]
    erasure.erase(executor, whole, omitted(PRUNED))
    positions = [entry.position for entry in old]
    deleted = erasure.delete_events(executor, positions, list(ended), cutoff)
    released = spared_events.note(executor, entries, deleted, cutoff)
    return Counter(operations=len(whole), events=len(deleted), examined=len(old)), released


def _release(transaction: Executor, key: str) -> bool:
    """False if a live join needs its receipt. Those that have failed are erased, and never fire."""
    waiting = join_erasure.lock_waiting_for(transaction, key)
    if not all(it.failed_at and it.ended > it.counts.get(State.SUCCEEDED, 0) for it in waiting):
        return False
    for join in waiting:
        join_erasure.erase(transaction, join.id)
    return True


def _with_follow_ups(executor: Executor, key: str, *, lock: bool = False) -> list[TodoRecord]:
    """Each has ended, but for a last follow-up that nobody has started."""
    found = [existing(executor, key, lock=lock)]
    while follow_up := found[-1].follow_up:
        found.append(existing(executor, follow_up, lock=lock))
    last, is_follow_up = found[-1], len(found) > 1
    if not (TodoState(last.state).is_final or (is_follow_up and last.state == TodoState.OPEN)):
        whose = f", which follows {key!r} with the same request," if is_follow_up else ""
        raise StaleDecision(
            f"The todo {last.key!r}{whose} has not ended, and still needs its text. "
            "Cancel it or let it end, then forget it."
        )
    return found


def _ended_steps(executor: Executor, todo: TodoRecord) -> list[str]:
    """Locks them."""
    steps = todo_erasure.steps(executor, todo.id)
    for key, has_ended in steps.items():
        if not (has_ended and erasure.lock(executor, key).has_ended):
            raise StaleDecision(
                f"{key!r}, a step of the todo {todo.key!r}, has not ended. "
                "Let it end, or settle it if its outcome is unknown, then forget the todo."
            )
    return list(steps)
