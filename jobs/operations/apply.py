"""Applying a decision to an operation, with what follows for its steps and for those that wait."""

from collections.abc import Callable, Collection

from ...models import moves, operations, outbox_writes, transitions
from ...models.flow import held_messages
from ...models.moves import Move
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ..definitions.policy import Effect, stored_policy
from . import endings
from .endings import Ending, Failure
from .leftovers import close_steps, unsettled_steps


class _Overtaken(Exception):
    pass


def move(
    executor: Executor, seen: Record, to: Move, *, in_hand: bool = False, if_silent: bool = False
) -> Record | None:
    """None, with nothing changed, if the operation is no longer as it was seen."""
    if has_steps(seen) and seen.state in (State.RUNNING, State.PENDING):
        try:
            with executor.atomic() as transaction:
                # The lock keeps the attempt from starting another step meanwhile.
                operations.read(transaction, seen.key, lock=True)
                to = close_steps(transaction, seen, to)
                moved = transitions.move(
                    transaction, seen, to, in_hand=in_hand, if_silent=if_silent
                )
                if moved is None:
                    raise _Overtaken
                if to.held_at:
                    held_messages.hold(transaction, moved, to.held_at)
        except _Overtaken:
            return None
    else:
        moved = transitions.move(executor, seen, to, in_hand=in_hand, if_silent=if_silent)
    if moved:
        wake_waiters(executor, moved)
    return moved


def end_attempt(
    executor: Executor,
    seen: Record,
    failure: Failure,
    *,
    in_hand: bool = False,
    if_silent: bool = False,
) -> Record | None:
    may_doubt = has_steps(seen) and not seen.in_doubt and failure.ending is not Ending.SUSPENDED
    if may_doubt and _has_reached_outside(executor, seen):
        seen = seen._replace(in_doubt=True)
    to = endings.after_attempt(seen, stored_policy(seen.policy), failure)
    return move(executor, seen, to, in_hand=in_hand, if_silent=if_silent)


def give_back(
    executor: Executor,
    token: str,
    unbegun: Collection[str],
    only: Callable[[str], bool] = lambda _claim: True,
) -> None:
    """Ends the claims that a token has on members of its pack whose bodies never began."""
    while records := [
        it
        for it in operations.claimed_with(executor, token)
        if it.key in unbegun and only(str(it.claim))
    ]:
        for record in records:
            end_attempt(executor, record, Failure(Ending.SUSPENDED, ""))


def wake_waiters(executor: Executor, record: Record) -> None:
    """If this is cut off, the relay's search through parked messages makes up for it."""
    if record.has_waiters and record.is_concluded:
        outbox_writes.wake_duplicates(executor, [record.key])
    if record.concurrency_key is not None:
        outbox_writes.wake_for_seats(executor, [record.concurrency_key])


def move_step(executor: Executor, seen: Record, to: Move) -> Record | None:
    """Settles a step from outside its parent's attempt, and lets the parent go on."""
    assert seen.parent is not None
    with executor.atomic() as transaction:
        # An ending of the parent that has already read its steps must read them again.
        transitions.touch(transaction, seen.parent)
        if seen.state is to.state is State.FAILED:
            moved = transitions.pass_over(transaction, seen)
        else:
            moved = transitions.move(transaction, seen, to)
        parent = operations.read(transaction, seen.parent)
        if moved and parent and _may_go_on(transaction, parent, to):
            onward = moves.resume(overrules=to.overrules).noting(**to.data)
            move(transaction, parent, onward)
        return moved


def has_steps(record: Record) -> bool:
    return record.parent is None and stored_policy(record.policy).effect is Effect.STEPS


def _may_go_on(executor: Executor, parent: Record, step_move: Move) -> bool:
    waits = parent.state is State.OUTCOME_UNKNOWN or (
        parent.state is State.FAILED and step_move.overrules
    )
    return waits and parent.arguments is not None and not unsettled_steps(executor, parent.key)


def _has_reached_outside(executor: Executor, parent: Record) -> bool:
    return operations.has_finished_step(executor, parent.key) or any(
        step.in_doubt for step in operations.unfinished_steps(executor, parent.key)
    )
