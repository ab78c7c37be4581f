"""Recording operations and their messages, in the caller's transaction if there is one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from ...models import operations, outbox_writes, outlines, transitions
from ...models.operations import Record
from ...models.payload import Payload
from ...models.postgres.statement import Executor
from ...models.slices import slices
from ...models.states import State
from ...models.transitions import NewOperation
from ..base.codec import Receipts
from ..base.sharing import sharing
from ..definitions.keys import idempotency_key
from ..definitions.task import Call, Definition
from ..errors import KeyConflict
from ..flow import debounce
from ..operations import matching
from ..operations.replies import Replies
from ..snapshots import UNEXAMINED, Operation, snapshot

# Of a batch's bodies, this much is kept in memory. The rest is written out again when it is sent.
_HELD_BYTES = 32 * 2**20
# Enough for the largest batch of ordinary calls, which then takes no second statement.
_FIRST_STATEMENT_BYTES = 12 * 2**20
# For less, sharing the caller's arguments would cost more time than it saves memory.
_WORTH_SHARING = 1_000

WriteBody = Callable[[], Payload]


class Submission(NamedTuple):
    new: NewOperation
    definition: Definition | None  # None in a sender without the task's code
    args: list[Any]
    kwargs: dict[str, Any]
    write_body: WriteBody | None = None  # set while `new` has an empty body

    def whole(self) -> NewOperation:
        return self.new if self.write_body is None else _with_body(self.new, self.write_body())


def batch_of(
    composed: Iterable[tuple[Submission, Call, Callable[[Submission], WriteBody | None]]],
) -> list[Submission]:
    """Takes little memory beyond the caller's own.

    Each comes with the arguments as the caller gave them, and a way to do without its body.
    """
    batch, room = [], _HELD_BYTES
    for submission, given, writer_for in composed:
        new, definition, args, kwargs, _ = submission
        size = len(new.message.body.text)
        if size >= _WORTH_SHARING:
            args, kwargs = list(sharing(args, given[0])), dict(sharing(kwargs, given[1]))
        kept = Submission(new, definition, args, kwargs)
        if (room := room - size) < 0 and (write_body := writer_for(kept)):
            kept = kept._replace(new=_without_body(new), write_body=write_body)
        batch.append(kept)
    return batch


class Enqueuer:
    def __init__(self, receipts: Receipts, replies: Replies, generation: Callable[[], int]) -> None:
        self._receipts = receipts
        self._replies = replies
        self._generation = generation

    def enqueue(self, executor: Executor, submission: Submission) -> Operation:
        new, generation = submission.whole(), self._generation()
        if (definition := submission.definition) and definition.debounce:
            run, is_first = debounce.take_call(executor, new, definition, generation)
            return replace(snapshot(run, self._receipts), created=is_first)
        first = _find(executor, new) if new.other_spellings else None
        while first is None:
            if created_at := transitions.record(executor, new, generation):
                return _created(submission, generation, created_at)
            first = _find(executor, new)
        return self._existing(executor, submission, first)

    def enqueue_many(self, executor: Executor, batch: Sequence[Submission]) -> list[Operation]:
        if not batch:
            return []
        if any(map(is_debounced, batch)):
            return self._enqueue_with_debounced(executor, batch)
        for keys in ([s.new.key for s in batch], [s.new.plain_key or s.new.key for s in batch]):
            [(key, times)] = Counter(keys).most_common(1)
            if times > 1:
                raise KeyConflict(
                    f"The key {key!r} is in this batch {times} times. Give each once."
                )
        generation = self._generation()
        with executor.atomic() as transaction:
            spellings = [key for s in batch for key in s.new.other_spellings]
            taken = outlines.in_use(transaction, spellings)
            free = {s.new.key: s for s in batch if taken.isdisjoint(s.new.other_spellings)}
            at, in_use = record_together(transaction, free.values(), generation)
            found = {
                first.key: self._existing_in_batch(transaction, free[first.key], first)
                for first in outlines.each_record(transaction, in_use)
            }
            for key in in_use:
                del free[key]
            return [
                _created(submission, generation, at)
                if (key := submission.new.key) in free
                # If it was not found, it is spelled otherwise, or `prune` has just dropped it.
                else found.get(key) or _sharing(self.enqueue(transaction, submission), submission)
                for submission in batch
            ]

    def _enqueue_with_debounced(
        self, executor: Executor, batch: Sequence[Submission]
    ) -> list[Operation]:
        """Those may share a subject. They go one by one, in one order everywhere."""
        merging = [place for place, each in enumerate(batch) if is_debounced(each)]
        merging.sort(key=lambda place: locking_order(batch[place]))
        with executor.atomic() as transaction:
            others = iter(self.enqueue_many(transaction, [s for s in batch if not is_debounced(s)]))
            runs = {place: self.enqueue(transaction, batch[place]) for place in merging}
        return [runs.get(place) or next(others) for place in range(len(batch))]

    def _existing_in_batch(
        self, executor: Executor, submission: Submission, first: Record
    ) -> Operation:
        operation = self._existing(executor, submission, first)
        is_large = len(first.arguments or "") >= _WORTH_SHARING
        return _sharing(operation, submission) if is_large else operation

    def _existing(self, executor: Executor, submission: Submission, first: Record) -> Operation:
        new, definition, args, kwargs, _ = submission
        task = new.message.task
        if definition is None:
            stored = self._receipts.arguments(first.arguments_type, first.arguments)
            if not matching.is_same_task(first, task, None):
                raise self._replies.conflict(first, task, None, None)
            if stored != (args, kwargs):
                # A worker compares the two, and logs `operation.conflict` if they differ.
                outbox_writes.add(executor, submission.whole().message, key=new.key)
            return snapshot(first, self._receipts)
        names = None
        if matching.is_same_task(first, task, definition):
            call = args, kwargs
            names = matching.differences(first, definition, call, new.digests, self._receipts)
        if names != []:
            raise self._replies.conflict(first, task, definition, names, (args, kwargs))
        return snapshot(first, self._receipts)


def is_debounced(submission: Submission) -> bool:
    return submission.definition is not None and submission.definition.debounce is not None


def locking_order(submission: Submission) -> str:
    """Debounced calls come last, by subject. In any other order, two batches could deadlock."""
    return (submission.new.plain_key or submission.new.key) if is_debounced(submission) else ""


def _find(executor: Executor, new: NewOperation) -> Record | None:
    return operations.find(executor, new.key, new.plain_key, new.other_spellings)


def record_together(
    transaction: Executor, batch: Iterable[Submission], generation: int
) -> tuple[datetime, list[str]]:
    """The time, and the keys that were already in use.

    One statement takes every key, so that a batch of any size has one order of locks and of ids.
    The messages that do not fit into it follow in slices.
    """
    rows, unsent, room = [], {}, _FIRST_STATEMENT_BYTES
    for submission in batch:
        new = submission.new
        if submission.write_body is not None or (room := room - _size(new)) < 0:
            unsent[new.key] = submission
            new = _without_body(new._replace(message=new.message._replace(envelope="")))
        rows.append(new)
    at, in_use = transitions.record_many(transaction, rows, generation)
    for key in in_use:
        unsent.pop(key, None)
    for some in slices(map(Submission.whole, unsent.values()), _size):
        transitions.fill(transaction, some)
    return at, in_use


def _size(new: NewOperation) -> int:
    return len(new.message.body.text) + len(new.message.envelope)


def _with_body(new: NewOperation, body: Payload) -> NewOperation:
    return new._replace(message=new.message._replace(body=body))


def _without_body(new: NewOperation) -> NewOperation:
    return _with_body(new, new.message.body._replace(text=""))


def _sharing(operation: Operation, submission: Submission) -> Operation:
    args, kwargs = operation.args, operation.kwargs
    return replace(
        operation, args=sharing(args, submission.args), kwargs=sharing(kwargs, submission.kwargs)
    )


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
        waits_for=UNEXAMINED,
    )
