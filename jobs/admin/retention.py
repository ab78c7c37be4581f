"""`forget` and `prune`. Both leave each key, fingerprint and state, so no duplicate can run."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Protocol

from ...models import chores, events, operations, outbox_writes
from ...models.admin import erasure, search
from ...models.operations import Record
from ...models.outbox import Message, MessageState
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ..base.codec import omitted
from ..base.sweeper import Chore
from ..base.text import person
from ..base.waiting import wait_for
from ..errors import InvalidCall, StaleDecision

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
                raise InvalidCall(f"{record.key!r} is part of a todo's evidence, which is kept.")
            if not standing.has_ended:
                raise StaleDecision(
                    f"{record.key!r} has not ended, and still needs its arguments. "
                    "Cancel or settle it, then forget it."
                )
            erased = self._erase(transaction, record.key)
            if record.arguments is not None:
                events.append(transaction, "operation.forgotten", record.key, data)
        for each in erased:
            task_ids = [each.task_id, *erasure.duplicates(executor, each.key)]
            self._copies.erase_results(each.key, task_ids, each.state)

    def forecast(self, age: float, *, drop_keys: bool) -> Forecast:
        cutoff = erasure.cutoff(self._database, age)
        found = erasure.count_prunable(self._database, cutoff, also_erased=drop_keys)
        return Forecast(cutoff, found, erasure.count_old_events(self._database, cutoff))

    def prune(self, cutoff: datetime) -> Iterator[Counter[str]]:
        """One short transaction at each step, which yields what it did.

        Every ending is in the log and leaves it with its payload, so the log's oldest events lead
        to all that is left to do, however many keys are stored.
        """
        while events.number(self._database, _BATCH) == _BATCH:
            yield Counter()
        cursor = 0
        while True:
            entries = erasure.oldest_events(self._database, cursor, cutoff, _BATCH)
            if not (old := [entry for entry in entries if entry.is_old]):
                return
            cursor, owners = entries[-1].position, sorted({entry.owner for entry in old})
            with self._database.atomic() as transaction:
                ended = erasure.lock_prunable(transaction, owners, cutoff)
                whole = [key for key, has_payload in ended.items() if has_payload]
                erasure.erase(transaction, whole, omitted(PRUNED))
                logs = erasure.delete_output(transaction, owners, cutoff)
                positions = [entry.position for entry in old]
                deleted = erasure.delete_events(transaction, positions, list(ended), cutoff)
            yield Counter(operations=len(whole), events=deleted, logs=logs, examined=len(old))

    def drop_keys(self, cutoff: datetime) -> Iterator[Counter[str]]:
        """After this, a duplicate of a dropped key runs as a new operation."""
        position, last = 0, search.ids_around(self._database, cutoff)[1]
        while batch := erasure.keys_after(self._database, position, last, _BATCH):
            position = batch[-1][0]
            with self._database.atomic() as transaction:
                ended = erasure.lock_prunable(transaction, [key for _, key in batch], cutoff)
                erasure.drop(transaction, list(ended))
            yield Counter(keys=len(ended))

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
        for told in erasure.subscribers_told(executor, erasure.erase_in_events(executor, key)):
            if erasure.lock(executor, told).has_ended:
                erased += self._erase(executor, told)
        return erased

    def _let_worker_answer(self, executor: Executor, record: Record) -> None:
        def is_answered() -> bool | None:
            owed = erasure.owed(executor, record.key, record.task_id)
            return owed is None or owed[0] not in (MessageState.SENT, MessageState.TAKEN) or None

        left = _TIME_TO_ANSWER - (record.now - record.updated_at).total_seconds()
        if left > 0:
            with suppress(TimeoutError):
                wait_for(is_answered, min(left, _TIME_TO_ANSWER), "")
