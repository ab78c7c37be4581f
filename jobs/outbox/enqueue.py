"""Recording operations and their messages, in the caller's transaction if there is one."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ...models import operations, outbox_writes, transitions
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ...models.transitions import NewOperation
from ..base.codec import Receipts
from ..definitions.keys import idempotency_key
from ..definitions.task import Definition
from ..errors import KeyConflict
from ..operations import matching
from ..operations.replies import Replies
from ..snapshots import Operation, snapshot


class Submission(NamedTuple):
    new: NewOperation
    definition: Definition | None  # None in a sender without the task's code
    args: list[Any]
    kwargs: dict[str, Any]


class Enqueuer:
    def __init__(self, receipts: Receipts, replies: Replies, generation: Callable[[], int]) -> None:
        self._receipts = receipts
        self._replies = replies
        self._generation = generation

    def enqueue(self, executor: Executor, submission: Submission) -> Operation:
        new, generation = submission.new, self._generation()
        first = _find(executor, new) if new.other_spellings else None
        while first is None:
            if created_at := transitions.record(executor, new, generation):
                return _created(submission, generation, created_at)
            first = _find(executor, new)
        return self._existing(executor, submission, first)

    def enqueue_many(self, executor: Executor, batch: Sequence[Submission]) -> list[Operation]:
        if not batch:
            return []
        for keys in ([s.new.key for s in batch], [s.new.plain_key or s.new.key for s in batch]):
            [(key, times)] = Counter(keys).most_common(1)
            if times > 1:
                raise KeyConflict(
                    f"The key {key!r} is in this batch {times} times. Give each once."
                )
        generation = self._generation()
        with executor.atomic() as transaction:
            taken = _read(transaction, [key for s in batch for key in s.new.other_spellings])
            free = [s.new for s in batch if taken.keys().isdisjoint(s.new.other_spellings)]
            created_at, in_use = transitions.record_many(transaction, free, generation)
            created = {new.key for new in free}.difference(in_use)
            firsts = _read(transaction, in_use)
            return [
                _created(submission, generation, created_at)
                if (key := submission.new.key) in created
                else self._existing(transaction, submission, firsts[key])
                if key in firsts
                # It is spelled otherwise, or `prune` has just dropped it.
                else self.enqueue(transaction, submission)
                for submission in batch
            ]

    def _existing(self, executor: Executor, submission: Submission, first: Record) -> Operation:
        new, definition, args, kwargs = submission
        task = new.message.task
        if definition is None:
            stored = self._receipts.arguments(first.arguments_type, first.arguments)
            if not matching.is_same_task(first, task, None):
                raise self._replies.conflict(first, task, None, None)
            if stored != (args, kwargs):
                # A worker compares the two, and logs `operation.conflict` if they differ.
                outbox_writes.add(executor, new.message, key=new.key)
            return snapshot(first, self._receipts)
        names = None
        if matching.is_same_task(first, task, definition):
            call = args, kwargs
            names = matching.differences(first, definition, call, new.digests, self._receipts)
        if names != []:
            raise self._replies.conflict(first, task, definition, names)
        return snapshot(first, self._receipts)


def _find(executor: Executor, new: NewOperation) -> Record | None:
    return operations.find(executor, new.key, new.plain_key, new.other_spellings)


def _read(executor: Executor, keys: list[str]) -> dict[str, Record]:
    return {record.key: record for record in operations.read_many(executor, keys)} if keys else {}


def _created(submission: Submission, generation: int, at: datetime) -> Operation:
    new = submission.new
    return Operation(
        key=new.key,
        task=new.message.task,
        task_id=new.message.task_id,
        args=submission.args,
        kwargs=submission.kwargs,
        state=State.PENDING,
        attempt=0,
        revision=1,
        idempotency_key=idempotency_key(new.key, generation),
        result=None,
        error=None,
        maybe_applied=False,
        created_at=at,
        updated_at=at,
        created=True,
    )
