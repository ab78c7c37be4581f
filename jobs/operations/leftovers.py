"""The steps that a workflow leaves behind when it moves, and what they make of that move."""

from dataclasses import replace

from ...models import moves, operations, transitions, waits
from ...models.moves import Move
from ...models.operations import Record, Role
from ...models.postgres.statement import Executor
from ...models.states import State
from ..definitions.policy import stored_policy
from . import endings

_WITHDRAWN = (State.CANCELLED, State.EXPIRED)
_GIVES_UP = (State.FAILED, State.ABORTED, *_WITHDRAWN)


def needs_a_person(step: Record) -> bool:
    """A workflow waits for these. `reconcile` may stand in for the person."""
    is_failed_undo = step.state is State.FAILED and step.role == Role.UNDO and not step.is_passed
    return is_failed_undo or step.state is State.OUTCOME_UNKNOWN


def unsettled_steps(executor: Executor, parent: str) -> list[Record]:
    return list(filter(needs_a_person, operations.unfinished_steps(executor, parent)))


def close_steps(transaction: Executor, locked: Record, to: Move) -> Move:
    """The move that the workflow makes in place of `to`."""
    steps = [_cut_off(transaction, s) for s in operations.unfinished_steps(transaction, locked.key)]
    undoes = False
    if locked.undoing is not None:
        if to.state not in (State.PENDING, State.ABORTED):
            to = moves.doubt(to.error, reconcile_in=None).noting(**to.data)
    elif to.state in _GIVES_UP and not to.keeps_steps:
        has_begun_a_step, undoes = operations.progress(transaction, locked.key)
        if to.state in _WITHDRAWN and has_begun_a_step:
            to = endings.aborted(to.state, to.error).noting(**to.data)
    if not _may_run_again(locked, to, steps):
        is_for_good = undoes or to.state is State.ABORTED
        steps = [stop(transaction, step, is_for_good) for step in steps]
    if unsettled := list(filter(needs_a_person, steps)):
        delay = _delay_before_asking(transaction, locked, unsettled)
        return moves.doubt(_why_it_waits(unsettled), reconcile_in=delay).noting(**to.data)
    if undoes:
        undoing = moves.begin_undoing(to.error or "It failed.")
        return undoing.noting(**to.data, **undoing.data)
    if to.signals and waits.any_has_come(transaction, locked.key, list(to.signals)):
        return replace(to, delay=0.0)  # since the body looked
    return to


def _may_run_again(parent: Record, to: Move, steps: list[Record]) -> bool:
    if to.state is State.ABORTED:
        return False
    return (
        to.state in (State.PENDING, State.AWAITING_REVIEW)
        or to.keeps_steps
        or parent.undoing is not None
        or any(map(needs_a_person, steps))
    )


def _cut_off(transaction: Executor, step: Record) -> Record:
    if step.state is not State.RUNNING:
        return step
    lost = endings.lost("its parent's attempt ended first")
    return _move(transaction, step, endings.after_step(step, stored_policy(step.policy), lost))


def stop(transaction: Executor, step: Record, is_for_good: bool) -> Record:
    """`failed` will do for one in doubt only if it has no undo, and can still be run again."""
    policy = stored_policy(step.policy)
    needs_answer = is_for_good or step.role == Role.UNDOABLE
    must_be_known = needs_answer and step.in_doubt and not step.is_passed
    if must_be_known and step.state is State.FAILED:
        step = _move(transaction, step, moves.resume())
    if step.state is not State.PENDING:
        return step
    if must_be_known:
        return _move(transaction, step, endings.unknown(policy, None))
    return _move(transaction, step, endings.stopped(step.in_doubt, policy, None))


def _move(transaction: Executor, step: Record, to: Move) -> Record:
    """Its own attempt may end it at the same moment."""
    moved = transitions.move(transaction, step, to) or operations.read(transaction, step.key)
    assert moved is not None
    return moved


def _why_it_waits(unsettled: list[Record]) -> str:
    names, first = ", ".join(repr(step.key) for step in unsettled), unsettled[0]
    if first.state is State.FAILED:
        return f"The undo {names} has failed: {first.error}"
    return f"The outcome of the step {names} is unknown: {first.error}"


def _delay_before_asking(
    executor: Executor, parent: Record, unsettled: list[Record]
) -> float | None:
    """A step's `reconcile` exists only inside the body, so the parent runs again to ask it."""
    delays = []
    for step in unsettled:
        if step.due_at is None:
            continue
        again = endings.delay_before_asking_again(step, stored_policy(step.policy))
        if again is None and step.is_due:
            transitions.ask_again(executor, step, None)
        elif step.is_due and step.claim != parent.claim:
            delays.append(again or 0.0)  # this run did not reach it; do not spin
        else:
            delays.append(max(0.0, (step.due_at - step.now).total_seconds()))
    return min(delays, default=None)
