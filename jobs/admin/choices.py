"""What a person can do about an operation, and what that means for a workflow and its steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...models import outlines
from ...models.admin import search
from ...models.operations import Record, Role
from ...models.postgres.statement import Executor
from ...models.states import FINAL_STATES, LIVE_STATES, State
from ..definitions.policy import stored_policy
from ..operations.apply import has_steps
from ..operations.leftovers import needs_a_person
from .operations import (
    OUTCOMES,
    may_be_forgotten,
    run_of,
    why_not_again,
    why_not_applied,
    why_not_cancelled,
)


class Choice(NamedTuple):
    label: str
    meaning: str


_UNDO_AGAIN = Choice("Run the undo again", "Then the other undos go on.")
_FOR_AN_UNDO = {
    "applied": Choice("The step has been undone", "As by hand. The other undos go on."),
    "not_applied": Choice("Let the step stand", "It is never undone. The other undos go on."),
    "run_again": _UNDO_AGAIN,
    "retry": _UNDO_AGAIN,
}
_FOR_AN_UNKNOWN_UNDO = {
    **_FOR_AN_UNDO,
    "run_again": _UNDO_AGAIN._replace(meaning="If it was applied after all, it may happen twice."),
}
_FOR_STUCK_UNDOING = {
    "not_applied": Choice("Stop undoing", "It ends aborted, and the remaining steps stand."),
    "run_again": Choice("Go on undoing", "Mend the cause first. No step is undone twice."),
}
_UNDO_BY_CANCEL = Choice("Cancel and undo", "Its steps are undone, and it ends aborted.")


@dataclass(frozen=True)
class Case:
    """An operation, with all that decides what can be done about it."""

    record: Record
    whole: Record  # itself, or a step's parent
    steps: Sequence[Record]
    may_be_forgotten: bool = False  # it is held after a restore

    @property
    def unsettled(self) -> list[Record]:
        """These are settled in its place."""
        return list(filter(needs_a_person, self.steps))

    @property
    def run_id(self) -> str | None:
        """If it is a step of a todo's run."""
        return run_of(self.whole)

    @property
    def has_step_to_undo(self) -> bool:
        return any(s.role == Role.UNDOABLE and s.state is State.SUCCEEDED for s in self.steps)

    @property
    def actions(self) -> list[str]:
        record, state = self.record, self.record.state
        is_kept, is_step = self.whole.arguments is not None, record.parent is not None
        is_unknown, has_failed = state is State.OUTCOME_UNKNOWN, state is State.FAILED
        can_run = why_not_again(record, self.whole) is None
        can_settle = needs_a_person(record) and not self.unsettled
        can_ask = can_settle and is_unknown and is_kept and record.undoing is None
        has_failed_undo = is_unknown and {s.state for s in self.unsettled} == {State.FAILED}
        goes_on = not is_step and record.undoing is None
        can_stop = state in LIVE_STATES and not record.cancel_requested and not self.run_id
        may_be_workflow = record.policy is None or has_steps(record)
        allowed = {
            "applied": (can_settle or self.may_be_forgotten) and why_not_applied(record) is None,
            "not_applied": can_settle,
            "run_again": can_settle and can_run,
            "reconcile": can_ask and stored_policy(record.policy).reconciles,
            "retry": (has_failed or has_failed_undo) and can_run,
            "review": state is State.AWAITING_REVIEW,
            "signal": goes_on and may_be_workflow and is_kept and state not in FINAL_STATES,
            "cancel": (goes_on and can_stop) or (has_failed and is_kept and self.has_step_to_undo),
            "forget": record.is_concluded and not is_unknown and is_kept and not is_step,
        }
        return [action for action, is_allowed in allowed.items() if is_allowed]

    def objection(self, action: str) -> str | None:
        """Why the library would refuse this of a workflow or a step, though its state fits."""
        record = self.record
        if action in OUTCOMES and self.unsettled:
            names = ", ".join(repr(step.key) for step in self.unsettled)
            return f"Settle the step {names}, and {record.key!r} goes on by itself."
        if action == "applied":
            return why_not_applied(record)
        if action in ("run_again", "retry") and record.parent:
            return why_not_again(record, self.whole)
        return why_not_cancelled(record) if action == "cancel" else None

    @property
    def choices(self) -> dict[str, Choice]:
        """Words for the actions that do not mean here what they usually do."""
        record = self.record
        if record.role == Role.UNDO:
            return _FOR_AN_UNDO if record.state is State.FAILED else _FOR_AN_UNKNOWN_UNDO
        if record.undoing is not None:
            return {"retry": _UNDO_AGAIN} if self.unsettled else _FOR_STUCK_UNDOING
        return {"cancel": _UNDO_BY_CANCEL} if self.has_step_to_undo else {}


def cases(executor: Executor, keys: Iterable[str]) -> Iterator[Case]:
    """Of those that exist, in no order. Workflows, steps and pending ones cost statements."""
    for record in search.outlines_of(executor, list(keys)):
        parents = search.outlines_of(executor, [record.parent] if record.parent else [])
        steps = outlines.steps(executor, record.key) if has_steps(record) else []
        is_held = may_be_forgotten(executor, record)
        yield Case(record, next(parents, record), [step.record for step in steps], is_held)
