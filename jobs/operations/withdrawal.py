"""Taking an operation back: `cancel`, Celery's `revoke`, and `expires`."""

from ...models import events, moves, operations, reviews, transitions
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ..definitions.policy import stored_policy
from . import apply, endings


def withdraw(
    executor: Executor, key: str, wish: State, by: str | None, *, in_hand: bool = False
) -> Record | None:
    """The operation as it stands afterwards. One that has started is only asked to stop."""
    with executor.atomic() as transaction:
        record = operations.read(transaction, key, lock=True)
        if record and wish is State.CANCELLED and has_steps_standing(transaction, record):
            record = transitions.move(transaction, record, moves.resume().noting(by=by))
        if record is None or (record.is_concluded and record.state is not State.OUTCOME_UNKNOWN):
            return record
        if record.undoing is not None:
            return record
        has_started = record.state in (State.RUNNING, State.OUTCOME_UNKNOWN)
        if has_started and (record.cancel_requested or wish is State.EXPIRED):
            return record
        asked = transitions.request_cancel(transaction, record)
        assert asked is not None  # the row is locked
        if has_started:
            data = {"task": record.task, "attempt": record.attempt, "by": by}
            events.append(transaction, "operation.cancel_requested", key, data)
            return asked
        if record.state is State.AWAITING_REVIEW:
            version = reviews.history(transaction, key)[-1].version
            reviews.close(transaction, key, version, "superseded", by, f"The operation was {wish}.")
        return end_unstarted(transaction, asked, wish, by, in_hand=in_hand)


def has_steps_standing(executor: Executor, record: Record) -> bool:
    """Whether it failed with steps to undo, as it does when its code has changed."""
    return (
        record.state is State.FAILED
        and record.arguments is not None
        and apply.has_steps(record)
        and operations.progress(executor, record.key).has_step_to_undo
    )


def end_unstarted(
    executor: Executor,
    locked: Record,
    wish: State,
    by: str | None,
    reason: str | None = None,
    *,
    in_hand: bool = False,
) -> Record | None:
    """For one that is pending, or whose review has just been closed."""
    # It was tried before its task asked for reviews, so it cannot end as if nothing had happened.
    was_tried = locked.maybe_applied or locked.waits_for is not None or locked.undoing is not None
    if locked.state is State.AWAITING_REVIEW and was_tried:
        pending = transitions.move(executor, locked, moves.close_review())
        assert pending is not None
        locked = pending
    to = endings.withdrawn(locked, stored_policy(locked.policy), wish, reason)
    return apply.move(executor, locked, to.noting(by=by), in_hand=in_hand)
