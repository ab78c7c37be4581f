"""An operation's attempts, put together from its events and from what failures have left."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...models import attempts
from ...models.attempts import Logged, Noted
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base.phrases import duration
from ..operations import endings
from ..operations.attempt_endings import AttemptEnding
from ..snapshots import Attempt

_LOST = endings.lost("").text.rstrip(" .")
_STATES = frozenset(State)
_WORDS: dict[str | None, str] = {
    None: "is running",
    AttemptEnding.SUCCEEDED: "succeeded",
    AttemptEnding.SUCCEEDED_LATE: "succeeded after it was given up",
    AttemptEnding.RAISED: "raised an error",
    AttemptEnding.RETRY: "asked for a retry",
    AttemptEnding.NOT_APPLIED: "applied nothing",
    AttemptEnding.CONFLICT: "was rolled back by Postgres",
    AttemptEnding.TIMED_OUT: "passed its time limit",
    AttemptEnding.LOST: "was lost",
    AttemptEnding.NOT_BEGUN: "was handed back before it began",
    AttemptEnding.SUSPENDED: "stopped to wait",
    AttemptEnding.STUCK: "could not go on",
    AttemptEnding.UNDONE: "finished undoing",
    AttemptEnding.ERASED: "ended without a receipt",
}
_ANSWERS: dict[str | None, str] = {
    **_WORDS,
    AttemptEnding.APPLIED: "found it applied",
    AttemptEnding.NOT_APPLIED: "found it not applied",
    AttemptEnding.CANNOT_TELL: "could not tell",
}


def of(executor: Executor, record: Record, most: int) -> list[Attempt]:
    """The latest, oldest first. Each is followed by what `reconcile` has answered about it."""
    first = max(1, record.attempt - most + 1)
    events: dict[int, list[Logged]] = defaultdict(list)
    for event in attempts.logged(executor, record.key, first):
        events[event.attempt].append(event)
    notes: dict[int, list[Noted]] = defaultdict(list)
    for note in attempts.noted(executor, record.key, first):
        notes[note.attempt].append(note)
    found = []
    for number in sorted(events):
        own = [it for it in notes[number] if not it.is_reconcile]
        if attempt := _attempt(events[number], own, has_call=record.arguments is not None):
            found += [attempt, *(_question(it) for it in notes[number] if it.is_reconcile)]
    return found


def title(it: Attempt) -> str:
    return f"reconcile, on attempt {it.number}" if it.is_reconcile else f"attempt {it.number}"


def outcome(it: Attempt) -> str:
    """Such as "raised an error, after 1.2 s"."""
    said = (_ANSWERS if it.is_reconcile else _WORDS).get(it.ending, str(it.ending))
    if it.ended_at is None:
        return said
    return f"{said}, after {duration((it.ended_at - it.started_at).total_seconds())}"


def _attempt(events: Sequence[Logged], notes: Sequence[Noted], *, has_call: bool) -> Attempt | None:
    """None if the event of its claim has been pruned."""
    claim, *later = events
    if claim.type != State.RUNNING:
        return None
    attempt = Attempt(number=claim.attempt, worker=claim.worker, started_at=claim.at)
    end = next((it for it in later if it.type in _STATES), None)
    if end is None:
        return attempt
    attempt = replace(
        attempt, ended_at=end.at, ending=_ending(end, has_call).value, error=end.error
    )
    if notes and end.type != State.SUCCEEDED:  # or its commit went through, unacknowledged
        # Its own process and the one that gave it up may both have left word.
        note = max(notes, key=lambda it: it.ending != AttemptEnding.LOST)
        traceback = note.traceback or next((it.traceback for it in notes if it.traceback), None)
        attempt = replace(attempt, ending=note.ending, error=note.error, traceback=traceback)
    if late := next((it for it in later if it.type == "late_result" or it.is_late), None):
        return replace(attempt, ended_at=late.at, ending=AttemptEnding.SUCCEEDED_LATE.value)
    return attempt


def _ending(end: Logged, has_call: bool) -> AttemptEnding:
    """For one that has left no note, or whose note has been erased with its call."""
    if end.type == State.SUCCEEDED:
        return AttemptEnding.SUCCEEDED
    if end.error and end.error.startswith(_LOST):
        return AttemptEnding.LOST
    if end.is_suspension:
        return AttemptEnding.SUSPENDED
    if end.error:
        return AttemptEnding.RAISED
    return AttemptEnding.NOT_BEGUN if has_call else AttemptEnding.ERASED


def _question(it: Noted) -> Attempt:
    assert it.started_at is not None
    return Attempt(
        number=it.attempt,
        worker=it.worker,
        started_at=it.started_at,
        ended_at=it.ended_at,
        ending=it.ending,
        error=it.error,
        traceback=it.traceback,
        is_reconcile=True,
    )
