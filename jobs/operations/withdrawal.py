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
        if record is None or (record.is_concluded and record.state is not State.OUTCOME_UNKNOWN):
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
    if locked.state is State.AWAITING_REVIEW and locked.maybe_applied:
        pending = transitions.move(executor, locked, moves.close_review())
        assert pending is not None
        locked = pending
    to = endings.withdrawn(locked, stored_policy(locked.policy), wish, reason)
    return apply.move(executor, locked, to.noting(by=by), in_hand=in_hand)
