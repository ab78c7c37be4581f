"""Recording operations and their messages, in the caller's transaction if there is one."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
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
from ..errors import InvalidCall, KeyConflict
from ..operations.replies import Replies
from ..snapshots import Operation, snapshot


class Submission(NamedTuple):
    new: NewOperation
    definition: Definition | None  # None in a sender without the task's code
    args: list[Any]
    kwargs: dict[str, Any]


class Enqueuer:
    def __init__(self, receipts: Receipts, replies: Replies) -> None:
        self._receipts = receipts
        self._replies = replies

    def enqueue(self, executor: Executor, submission: Submission) -> Operation:
        while not (created_at := transitions.record(executor, submission.new)):
            if first := operations.read(executor, submission.new.key):
                return self._existing(executor, submission, first)
        return _created(submission, created_at)

    def enqueue_many(self, executor: Executor, batch: Sequence[Submission]) -> list[Operation]:
        if not batch:
            return []
        [(key, times)] = Counter(submission.new.key for submission in batch).most_common(1)
        if times > 1:
            raise KeyConflict(f"The key {key!r} is in this batch {times} times. Give each once.")
        with executor.atomic() as transaction:
            created_at, in_use = transitions.record_many(transaction, [s.new for s in batch])
            firsts = {r.key: r for r in operations.read_many(transaction, in_use)} if in_use else {}
            dropped = set(in_use) - firsts.keys()  # by `prune`, just now
            return [
                self._existing(transaction, submission, firsts[key])
                if (key := submission.new.key) in firsts
                else self.enqueue(transaction, submission)
                if key in dropped
                else _created(submission, created_at)
                for submission in batch
            ]

    def _existing(self, executor: Executor, submission: Submission, first: Record) -> Operation:
        new, definition, *_ = submission
        is_same = self._is_same_call(submission, first)
        if is_same is False:
            call = submission.args, submission.kwargs
            raise self._replies.conflict(first, new.message.task, definition, call)
        if is_same is None:
            # A worker compares the two, and logs `operation.conflict` if they differ.
            outbox_writes.add(executor, new.message, key=new.key)
        return snapshot(first, self._receipts)

    def _is_same_call(self, submission: Submission, first: Record) -> bool | None:
        """None if that takes the task's code."""
        new, definition, args, kwargs = submission
        if first.task != new.message.task or first.parent is not None:
            return False
        if new.fingerprint is not None and first.fingerprint is not None:
            return new.fingerprint == first.fingerprint
        stored = self._receipts.arguments(first.arguments_type, first.arguments)
        if definition is None or stored is None:
            return True if stored == (args, kwargs) else None
        with suppress(InvalidCall):
            return definition.fingerprint_of(*stored) == new.fingerprint
        return False


def _created(submission: Submission, at: datetime) -> Operation:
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
        idempotency_key=idempotency_key(new.key, 0),
        result=None,
        error=None,
        maybe_applied=False,
        created_at=at,
        updated_at=at,
        created=True,
    )
