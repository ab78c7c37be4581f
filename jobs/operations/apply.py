"""Applying a decision to an operation, with what follows for its steps and for those that wait."""

from ...models import moves, operations, outbox_writes, transitions
from ...models.moves import Move
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ..definitions.policy import Effect, stored_policy
from . import endings
from .endings import Failure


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
                to = _close_steps(transaction, seen, to)
                moved = transitions.move(
                    transaction, seen, to, in_hand=in_hand, if_silent=if_silent
                )
                if moved is None:
                    raise _Overtaken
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
    if has_steps(seen) and not seen.in_doubt and _has_reached_outside(executor, seen):
        seen = seen._replace(in_doubt=True)
    to = endings.after_attempt(seen, stored_policy(seen.policy), failure)
    return move(executor, seen, to, in_hand=in_hand, if_silent=if_silent)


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
        moved = transitions.move(transaction, seen, to)
        parent = operations.read(transaction, seen.parent)
        if moved and parent and _may_go_on(transaction, parent, to):
            onward = moves.resume(overrules=to.overrules).noting(**to.data)
            move(transaction, parent, onward)
        return moved


def has_steps(record: Record) -> bool:
    return record.parent is None and stored_policy(record.policy).effect is Effect.STEPS


def unknown_steps(executor: Executor, parent: str) -> list[Record]:
    steps = operations.unfinished_steps(executor, parent)
    return [step for step in steps if step.state is State.OUTCOME_UNKNOWN]


def _may_go_on(executor: Executor, parent: Record, step_move: Move) -> bool:
    waits = parent.state is State.OUTCOME_UNKNOWN or (
        parent.state is State.FAILED and step_move.overrules
    )
    return (
        waits
        and parent.arguments is not None
        and (step_move.overrules or not parent.cancel_requested)
        and not unknown_steps(executor, parent.key)
    )


def _has_reached_outside(executor: Executor, parent: Record) -> bool:
    return operations.has_finished_step(executor, parent.key) or any(
        step.in_doubt for step in operations.unfinished_steps(executor, parent.key)
    )


def _close_steps(executor: Executor, parent: Record, to: Move) -> Move:
    """Ends the steps that the parent leaves behind. An unknown one makes the parent unknown."""
    for step in operations.unfinished_steps(executor, parent.key):
        if step.state is State.RUNNING:
            cut_off = endings.lost("its parent's attempt ended first")
            transitions.move(
                executor, step, endings.after_step(step, stored_policy(step.policy), cut_off)
            )
    may_run_again = to.state in (State.PENDING, State.AWAITING_REVIEW) or (
        not parent.cancel_requested and bool(unknown_steps(executor, parent.key))
    )
    if not may_run_again:
        for step in operations.unfinished_steps(executor, parent.key):
            if step.state is State.PENDING:
                stop = endings.stopped(step.in_doubt, stored_policy(step.policy), None)
                transitions.move(executor, step, stop)
    unknowns = unknown_steps(executor, parent.key)
    if not unknowns:
        return to
    names = ", ".join(repr(step.key) for step in unknowns)
    error = f"The outcome of the step {names} is unknown: {unknowns[0].error}"
    delay = _delay_before_asking(executor, parent, unknowns)
    return moves.doubt(error, reconcile_in=delay).noting(**to.data)


def _delay_before_asking(
    executor: Executor, parent: Record, unknowns: list[Record]
) -> float | None:
    """A step's `reconcile` exists only inside the body, so the parent runs again to ask it."""
    delays = []
    for step in unknowns:
        if step.due_at is None:
            continue
        again = endings.delay_before_asking_again(step, stored_policy(step.policy))
        if parent.cancel_requested or (again is None and step.is_due):
            transitions.ask_again(executor, step, None)
        elif step.is_due and step.claim != parent.claim:
            delays.append(again or 0.0)  # this run did not reach it; do not spin
        else:
            delays.append(max(0.0, (step.due_at - step.now).total_seconds()))
    return min(delays, default=None)
