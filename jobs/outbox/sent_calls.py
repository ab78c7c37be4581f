"""Recording calls that were sent through Celery. Each caller awaits an answer under its own id."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...models import callers, operations, outbox_writes, transitions
from ...models.callers import Caller
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ..base.codec import Receipts
from ..errors import KeyConflict
from ..flow import debounce
from ..operations import matching
from ..operations.replies import Replies
from .enqueue import Submission, is_debounced, locking_order, record_together

# After the first caller's id, in the id of the same call in another canvas.
AGAIN = "~"


class SentCall(NamedTuple):
    submission: Submission
    is_followed: bool


class Recorded(NamedTuple):
    key: str  # as the operation's first call spelled it
    is_first: bool = True
    conflicts: bool = False
    # Under the first caller's own id, where no worker could store it without hiding the receipt.
    refusal: KeyConflict | None = None


class SentCalls:
    def __init__(self, receipts: Receipts, replies: Replies, generation: Callable[[], int]) -> None:
        self._receipts = receipts
        self._replies = replies
        self._generation = generation

    def record(
        self,
        executor: Executor,
        call: SentCall,
        lock_timeout: str | None = None,
        *,
        looks_first: bool = False,
    ) -> Recorded:
        """Safe to repeat: the same call under the same id is one message.

        An insert waits for whoever is writing that key's row, which a look does not.
        """
        new, generation = call.submission.new, self._generation()
        if (definition := call.submission.definition) and definition.debounce:
            return Recorded(*debounce.take_awaited_call(executor, new, definition, generation))
        may_be_first = not (new.other_spellings or looks_first)
        while True:
            if may_be_first and transitions.record(
                executor, new, generation, lock_timeout=lock_timeout
            ):
                return Recorded(new.key)
            first = operations.find(executor, new.key, new.plain_key, new.other_spellings)
            if first and (recorded := self._repeat(executor, call, first)):
                return recorded
            may_be_first = True

    def record_many(self, transaction: Executor, calls: Sequence[SentCall]) -> list[Recorded]:
        """Of those that share a key, the earliest is the first caller."""
        together: dict[str, int] = {}
        seen: set[str] = set()
        for place, (submission, _) in enumerate(calls):
            new = submission.new
            spellings = {new.key, new.plain_key or new.key, *new.other_spellings}
            if seen.isdisjoint(spellings) and not (new.other_spellings or is_debounced(submission)):
                together[new.key] = place
            seen |= spellings
        created: set[int] = set()
        if len(together) > 1:
            batch = [calls[place].submission for place in together.values()]
            _, in_use = record_together(transaction, batch, self._generation())
            created = {*together.values()} - {together[key] for key in in_use}
        rest = [place for place in range(len(calls)) if place not in created]
        rest.sort(key=lambda place: locking_order(calls[place].submission))
        recorded = {place: self.record(transaction, calls[place]) for place in rest}
        return [
            recorded.get(place) or Recorded(call.submission.new.key)
            for place, call in enumerate(calls)
        ]

    def _repeat(self, executor: Executor, call: SentCall, first: Record) -> Recorded | None:
        """None if `prune` has just dropped the operation."""
        new, definition, args, kwargs, _ = call.submission
        message, names = new.message, None
        assert definition is not None
        if matching.is_same_task(first, message.task, definition):
            made = new.digests
            names = matching.differences(first, definition, (args, kwargs), made, self._receipts)
        conflicts = names != []

        is_in_another_canvas = call.is_followed and first.arguments != message.body.text
        refusal = None
        if first.task_id == message.task_id and conflicts:
            refusal = self._replies.conflict(first, message.task, definition, names, (args, kwargs))
        if first.task_id == message.task_id and is_in_another_canvas:
            # The first message may still be in the outbox, so this one needs an id of its own.
            made_of = hashlib.sha256(message.body.text.encode()).hexdigest()[:16]
            message = message._replace(task_id=f"{first.task_id}{AGAIN}{made_of}")
        if first.task_id == message.task_id:
            return Recorded(first.key, not conflicts, conflicts, refusal)
        digest = (
            hashlib.sha256(message.body.text.encode()).hexdigest() if call.is_followed else None
        )
        with executor.atomic() as transaction:
            caller = Caller(message.task_id, first.key, conflicts)
            if is_new := callers.add_duplicate(transaction, caller, digest):
                outbox_writes.add(
                    transaction, message, key=first.key, delay=new.delay, not_before=new.not_before
                )
        return None if is_new is None else Recorded(first.key, False, conflicts, refusal)
