"""Operations whose task has `review=True`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...models import operations, reviews, transitions
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.reviews import ReviewRecord
from ...models.states import State
from ...models.transitions import Move
from ..base.redaction import redact
from ..base.text import storable
from ..definitions.policy import stored_policy
from . import apply, endings

KIND = "operation"


def is_approved(executor: Executor, key: str) -> bool:
    return any(r.kind == KIND and r.state == "approved" for r in reviews.history(executor, key))


def open_review(
    executor: Executor, seen: Record, arguments: Mapping[str, Any], timeout: float | None
) -> bool:
    call = f"{seen.task}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"
    with executor.atomic() as transaction:
        record = operations.read(transaction, seen.key, lock=True)
        if record is None or record.revision != seen.revision:
            return False
        if not reviews.open_next(transaction, seen.key, KIND, storable(redact(call)), timeout):
            return False
        return apply.move(transaction, record, Move(State.AWAITING_REVIEW)) is not None


class ReviewedOperations:
    """What the reviews mechanism does to an operation."""

    can_be_revised = False

    def lock(self, executor: Executor, key: str) -> None:
        operations.read(executor, key, lock=True)

    def decided(self, executor: Executor, review: ReviewRecord) -> None:
        record = operations.read(executor, review.key)
        if record is None or record.state is not State.AWAITING_REVIEW:
            return
        data = {"by": review.decided_by}
        if review.state == "approved":
            apply.move(executor, record, Move(State.PENDING, 0.0, data=data))
            return
        if record.maybe_applied:  # it was tried before its task asked for reviews
            record = transitions.move(executor, record, Move(State.PENDING, 0.0))
            assert record is not None
        wish, reason = State(review.state), review.reason or None
        to = endings.withdrawn(record, stored_policy(record.policy), wish, reason)
        apply.move(executor, record, replace(to, data=data))
