"""A workflow as people are shown it: its steps, sleeps and signals in order, and where it is."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ...models.operations import Record, Role
from ...models.states import ENDED_STATES, State
from ...models.waits import Kind, Wait
from ..base.masking import masked
from ..base.phrases import When
from ..definitions.keys import undo_key
from ..snapshots import Event
from .choices import Case
from .reasons import awaited, due_at

_UNDO_STATUS = {
    State.SUCCEEDED: "undone",
    State.FAILED: "undo_failed",
    State.OUTCOME_UNKNOWN: "undo_unknown",
}


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A step with its undo, a sleep, or a signal with the wait for it."""

    kind: str  # step, sleep or signal
    name: str
    status: str
    note: str = ""
    begun_at: datetime | None  # None for a signal that nothing has waited for
    until: datetime | None = None  # a sleep's end, a wait's time-out or a step's next try
    key: str | None = None
    undo_key: str | None = None  # once its undo has begun
    error: str | None = None  # its undo's, if it has one
    signalled_at: datetime | None = None
    by: str | None = None
    data: Any = None

    def detail(self, when: When) -> str:
        moment = self.signalled_at or self.until
        note = self.note.format(when=moment and when(moment), by=f" from {self.by}" * bool(self.by))
        return " ".join(filter(None, [note, self.error]))


@dataclass(frozen=True, kw_only=True)
class Workflow:
    entries: list[Entry]
    waits_for: str | None  # right now
    waits_until: datetime | None  # None also if the wait has no time-out
    undoing: str | None  # why. It stays when the undoing is over, until it is erased

    @property
    def awaited_signals(self) -> list[str]:
        return [each.name for each in self.entries if each.status == "waiting"]


def workflow_of(case: Case, waits: Sequence[Wait], data: Mapping[str, Any]) -> Workflow:
    """`data` is what may be shown of each signal, by its name."""
    record = case.record
    undos = {step.key: step for step in case.steps if step.role == Role.UNDO}
    steps = [
        _step(record, step, undos.get(undo_key(step.key)) if step.role else None)
        for step in case.steps
        if step.key not in undos
    ]
    others = [_wait(record, wait, data.get(wait.name)) for wait in waits]
    begun = heapq.merge(
        steps, (it for it in others if it.begun_at), key=lambda it: it.begun_at or record.now
    )
    reason = awaited(record)
    return Workflow(
        entries=[*begun, *(it for it in others if not it.begun_at)],
        waits_for=reason,
        waits_until=due_at(record) if reason else None,
        undoing=masked(record.undoing) or None,
    )


def _step(whole: Record, step: Record, undo: Record | None) -> Entry:
    latest = undo or step
    status, note = _undo_status(undo) if undo else _step_status(whole, step)
    is_to_be_retried = latest.state is State.PENDING and not latest.is_due
    return Entry(
        kind="step",
        name=step.key.removeprefix(f"{whole.key}#"),
        status=status,
        note="The next try is at {when}." if is_to_be_retried else note,
        begun_at=step.created_at,
        until=latest.due_at if is_to_be_retried else None,
        key=step.key,
        undo_key=undo and undo.key,
        error=None if latest.state is State.SUCCEEDED else masked(latest.error),
    )


def _step_status(whole: Record, step: Record) -> tuple[str, str]:
    if step.state is State.SUCCEEDED:
        if whole.undoing is None and whole.state not in ENDED_STATES - {State.SUCCEEDED}:
            return "done", "The body had gone on without it." if step.is_passed else ""
        if step.role != Role.UNDOABLE:
            return "stands", "It has no undo."
        is_next = whole.undoing is not None and whole.state is not State.ABORTED
        return "stands", "Its undo is still to come." if is_next else "It has not been undone."
    if step.is_passed:
        return "passed_over", "The body went on without it."
    if step.state is State.OUTCOME_UNKNOWN:
        return str(step.state), "It may or may not have been applied."
    return "retrying" if step.state is State.PENDING else str(step.state), ""


def _undo_status(undo: Record) -> tuple[str, str]:
    if undo.is_passed and undo.state is not State.SUCCEEDED:
        return "stands", "A person let it stand."
    return _UNDO_STATUS.get(undo.state, "undoing"), ""


def _wait(whole: Record, wait: Wait, data: Any) -> Entry:
    status, note = _wait_status(whole, wait)
    is_signalled = wait.signalled_at is not None
    return Entry(
        kind=wait.kind,
        name=wait.name,
        status=status,
        note=note,
        begun_at=wait.begun_at,
        until=wait.wakes_at,
        signalled_at=wait.signalled_at,
        by=masked(wait.signalled_by),
        data=data if is_signalled else None,
    )


def _wait_status(whole: Record, wait: Wait) -> tuple[str, str]:
    goes_on = whole.state not in ENDED_STATES and whole.undoing is None
    if wait.signalled_at and wait.begun_at:
        return "received", "It came{by} at {when}."
    if wait.signalled_at:
        return "early" if goes_on else "unused", "It came{by} at {when}, with no wait for it."
    is_sleep = wait.kind == Kind.SLEEP
    if wait.ran_out or (goes_on and wait.wakes_at and wait.wakes_at <= whole.now):
        return ("slept", "It ended at {when}.") if is_sleep else ("timed_out", "At {when}.")
    if not goes_on:
        return "cut_short", "The workflow stopped first."
    if is_sleep:
        return "sleeping", "Until {when}."
    return "waiting", "It times out at {when}." if wait.wakes_at else "It has no time-out."


def meaning(case: Case) -> str | None:
    """Where a workflow or a step is, if it is not pending and its state alone would mislead."""
    record = case.record
    if record.parent:
        return _meaning_of_step(case)
    if record.state is State.ABORTED:
        return "It ended early. Its steps say what stands and what was undone."
    if record.undoing is None:
        if record.state is State.FAILED and "cancel" in case.actions:
            return "It failed, and nothing was undone. Retry it, or cancel it to have it undone."
        return None
    if any(step.state is State.FAILED for step in case.unsettled):
        return "It is being undone, and an undo has failed."
    if case.unsettled:
        return "It is being undone, and a step's outcome is unknown."
    if record.state is State.OUTCOME_UNKNOWN:
        return "It is being undone, and cannot go on until a person decides."
    return "It is being undone, and will end aborted."


def _meaning_of_step(case: Case) -> str | None:
    step = case.record
    if step.state is not State.FAILED:
        return None
    if step.role == Role.UNDO:
        if step.is_passed:
            return "A person let its step stand, so this undo never runs again."
        if step.in_doubt:
            return "This undo has failed, but an attempt may have been applied. Ask the provider."
        return "This undo has failed, so its step still stands. The workflow waits for a decision."
    if "retry" not in case.actions and case.whole.arguments is not None:
        return "Its workflow has gone on without it, so it never runs again."
    return None


def headline(event: Event) -> str | None:
    """For the events that only a workflow has."""
    if event.type == "operation.pending" and event.data.get("undoing"):
        return "undoing began"
    if event.type == "operation.pending" and event.data.get("waits_for"):
        return "began to wait"
    signals = {"operation.signalled": "a signal came", "operation.late_signal": "a signal was late"}
    return signals.get(event.type)
