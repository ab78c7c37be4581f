"""Taking an operation back: `cancel`, Celery's `revoke`, and `expires`."""

from dataclasses import replace

from ...models import events, operations, reviews, transitions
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
            if record.maybe_applied:  # it was tried before its task asked for reviews
                asked = transitions.move(transaction, asked, transitions.Move(State.PENDING, 0.0))
                assert asked is not None
        to = endings.withdrawn(asked, stored_policy(asked.policy), wish)
        return apply.move(transaction, asked, replace(to, data={"by": by}), in_hand=in_hand)
