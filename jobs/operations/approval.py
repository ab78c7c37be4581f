"""Operations whose task has `review=True`."""

from collections.abc import Mapping
from typing import Any

from ...models import moves, operations, reviews
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.reviews import ReviewRecord
from ...models.states import State
from ..base.masking import masked
from ..base.text import storable
from . import apply
from .withdrawal import end_unstarted

KIND = "operation"


def is_approved(executor: Executor, key: str) -> bool:
    return any(r.kind == KIND and r.state == "approved" for r in reviews.history(executor, key))


def open_review(
    executor: Executor, seen: Record, arguments: Mapping[str, Any], timeout: float | None
) -> bool:
    shown = ", ".join(f"{name}={value!r}" for name, value in masked(arguments).items())
    call = storable(f"{seen.task}({shown})")
    with executor.atomic() as transaction:
        record = operations.read(transaction, seen.key, lock=True)
        if record is None or record.revision != seen.revision:
            return False
        if not reviews.open_next(transaction, seen.key, KIND, call, timeout):
            return False
        return apply.move(transaction, record, moves.open_review()) is not None


class ReviewedOperations:
    """What the reviews mechanism does to an operation."""

    can_be_revised = False

    def lock(self, executor: Executor, key: str) -> None:
        operations.read(executor, key, lock=True)

    def decided(self, executor: Executor, review: ReviewRecord) -> None:
        record = operations.read(executor, review.key)
        if record is None or record.state is not State.AWAITING_REVIEW:
            return
        if review.state == "approved":
            apply.move(executor, record, moves.close_review().noting(by=review.decided_by))
        else:
            wish, reason = State(review.state), review.reason or None
            end_unstarted(executor, record, wish, review.decided_by, reason)
