"""How values read on a page."""

import heapq
import pprint
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from ...jobs.admin import workflows
from ...jobs.admin.choices import Case, Choice
from ...jobs.admin.diffs import FileDiff
from ...jobs.admin.history import History
from ...jobs.admin.holds import RESTORE_WARNING, Hold, Reason
from ...jobs.admin.overview import NEED_A_PERSON, Count
from ...jobs.admin.todos import StepView
from ...jobs.base import phrases
from ...jobs.base.escaping import as_printed
from ...jobs.base.masking import masked
from ...jobs.base.redaction import redact_prose
from ...jobs.base.text import shortened
from ...jobs.pipelines.evidence import SEVERITY, Outcome, Purpose, Result, Trial
from ...jobs.pipelines.verdict import Verdict, ties_of
from ...jobs.reviews import subject_of
from ...jobs.snapshots import Attempt, Event, Group
from ...models import operations
from ...models.reviews import ReviewRecord
from ...models.states import ENDED_STATES, State

_LONGEST_TEXT = 50_000
_MOST_DIFF_LINES = 5_000
_MOST_LINES_OF_A_FILE = 1_000
MOST_FILES = 500
_MOST_CHECKS = 25
_TONES = {
    "good": ("succeeded", "done", "passed", "approved", "received", "slept"),
    "bad": ("failed", "checks_failed", "conflict", "error", "undo_failed", "restore", "breaker"),
    "doubt": ("outcome_unknown", "unknown", "late_result", "late_signal", "undo_unknown", "stands"),
    "ask": ("awaiting_review", "open", "paused", "throttled"),
    "busy": ("running", "waiting", "sleeping", "retrying", "undoing"),
    "undone": ("aborted", "undone"),
    "plain": ("finished", "stopped"),
}
_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))
_EVENTS = {
    "operation.pending": "Queued",
    "operation.running": "Attempt {attempt} began",
    "operation.replayed": "A duplicate was answered from the record",
    "operation.conflict": "A call with other arguments was refused",
    "operation.late_result": "An attempt that had been replaced succeeded",
    "operation.reconcile": "Reconcile was asked for",
    "review.open": "Review opened",
}
_TOLD_ELSEWHERE = ("task", "attempt", "kind", "undoing")


class Action(NamedTuple):
    state: str | None  # of the operations that it is always offered for
    label: str
    meaning: str


ACTIONS = {
    "applied": Action(
        "outcome_unknown", "It was applied", "It ends succeeded, and what follows it goes on."
    ),
    "not_applied": Action(
        "outcome_unknown", "It was not applied", "It ends failed, and can be retried later."
    ),
    "run_again": Action(
        "outcome_unknown", "Run it again", "If it was applied after all, that may happen twice."
    ),
    "reconcile": Action(
        "outcome_unknown", "Ask reconcile", "A worker asks the provider, if the task knows how."
    ),
    "retry": Action("failed", "Retry", "It runs again with the same arguments."),
    "cancel": Action(None, "Cancel", "It ends, and a workflow's steps are undone."),
}


def choices(cases: Sequence[Case]) -> dict[str, Choice]:
    """Each action's words. Where it means several things among them, it says them all."""
    words = {}
    for name, action in ACTIONS.items():
        usual = Choice(action.label, action.meaning)
        meant = list(
            dict.fromkeys(it.choices.get(name, usual) for it in cases if name in it.actions)
        )
        each = (
            it.meaning if it == usual else f"For some: {it.label}. {it.meaning}" for it in meant
        )
        words[name] = (
            meant[0] if len(meant) == 1 else Choice(usual.label, " ".join(each) or usual.meaning)
        )
    return words


def cancelling(case: Case) -> Choice:
    is_running = case.record.state is State.RUNNING
    meaning = "It is asked to stop, but may finish" if is_running else "It will not be run"
    usual = Choice("Cancel operation", f"{meaning}. That is for good, and its key stays used.")
    return case.choices.get("cancel", usual)


def question(history: History) -> str:
    record = history.case.record
    if record.role == operations.Role.UNDO:
        return "This undo has failed" if record.state is State.FAILED else "Was the step undone?"
    if record.undoing is not None:
        return "An undo has failed" if history.case.unsettled else "Its undoing cannot go on"
    return (
        "It failed, and is safe to run again" if "retry" in history.actions else "Was it applied?"
    )


def by_task(holds: Sequence[Hold]) -> dict[str, list[Hold]]:
    """One button resumes a task, whatever holds it."""
    found: dict[str, list[Hold]] = {}
    for it in holds:
        found.setdefault(it.name, []).append(it)
    return found


def warning(holds: Sequence[Hold]) -> str | None:
    return RESTORE_WARNING if any(it.reason is Reason.RESTORE for it in holds) else None


def label(state: str) -> str:
    return state.replace("_", " ")


def tone(state: str) -> str:
    return next((name for name, states in _TONES.items() if state in states), "quiet")


def tone_of_attempt(it: Attempt) -> str:
    if it.ending is None:
        return "busy"
    return "bad" if it.error else "good" if it.ending in ("succeeded", "applied") else "quiet"


def amount(count: Count) -> str:
    return f"{count.number:,}" if count.is_exact else f"about {int(float(f'{count.number:.2g}')):,}"


def has_ended(state: str) -> bool:
    return state in ENDED_STATES


def shares(group: Group) -> list[tuple[str, int]]:
    """From left to right in its bar: what has ended, and last what has not begun."""
    order = sorted(
        group.counts,
        key=lambda state: (not has_ended(state), state != State.SUCCEEDED, state == State.PENDING),
    )
    return [(state, group.counts[state]) for state in order if group.counts[state]]


def needing_a_person(group: Group) -> list[tuple[str, int]]:
    return [(state, group.counts[state]) for state in NEED_A_PERSON if group.counts[state]]


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(length: timedelta | float) -> str:
    seconds = abs(length.total_seconds() if isinstance(length, timedelta) else length)
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{int(seconds // size)} {unit}"
    return f"{seconds:.1f} s"


def now() -> datetime:
    return datetime.now(UTC)


def since(moment: datetime) -> str:
    return phrases.span((now() - moment).total_seconds())


def ago(moment: datetime) -> str:
    age = now() - moment
    if abs(age) < timedelta(seconds=2):
        return "now"
    return f"{span(age)} ago" if age > timedelta(0) else f"in {span(age)}"


def due(moment: datetime) -> str:
    when = ago(moment)
    return f"was due {when}" if when.endswith("ago") else f"is due {when}"


def brief(text: str | None, longest: int = 140) -> str:
    return _one_line(shortened(as_printed(text or ""), 4 * longest), longest)


def subject(review: ReviewRecord) -> str:
    """Whole, since an approval covers all of it."""
    return subject_of(review)


def gist(review: ReviewRecord, longest: int = 140) -> str:
    return _one_line(subject_of(review)[: 4 * longest], longest)


def _one_line(text: str, longest: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= longest else f"{line[:longest]}…"


def excerpt(text: str) -> str:
    """The start and the end of a long text, without secrets."""
    return _ends(redact_prose(text))


def printed(text: str) -> str:
    return excerpt(as_printed(text))


def _ends(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


def pretty(value: Any) -> str:
    text = repr(value := masked(value))
    if len(text) < _LONGEST_TEXT:
        text = pprint.pformat(value, width=100, sort_dicts=False)
    return _ends(text)


def headline(event: Event) -> str:
    kind, _, state = event.type.partition(".")
    if special := workflows.headline(event):
        return special.capitalize()
    if event.type in _EVENTS:
        return _EVENTS[event.type].format(attempt=event.data.get("attempt", ""))
    return f"Review {state}" if kind == "review" else label(state).capitalize()


def particulars(event: Event) -> list[tuple[str, str]]:
    return [
        (label(name), brief(str(value), 500))
        for name, value in masked(event.data).items()
        if name not in _TOLD_ELSEWHERE and value is not None
    ]


def shortest_first(files: list[FileDiff]) -> Iterator[tuple[int, FileDiff, list[tuple[str, str]]]]:
    """Each with its place in the list, and as many of its lines as the page has room for."""
    room = _MOST_DIFF_LINES
    for place, file in sorted(enumerate(files[:MOST_FILES]), key=lambda it: len(it[1].lines)):
        lines = file.lines[: min(room, _MOST_LINES_OF_A_FILE)]
        room -= len(lines)
        yield place, file, lines


def verdict_parts(verdict: Verdict) -> tuple[list[str], list[tuple[str, str, list[str]]]]:
    """What comes first, and then the other lines under their headings, each with its tone."""
    ties = ties_of(verdict)
    sections = (
        ("Why it failed", "bad", verdict.reasons),
        ("Checked", "good", verdict.checked),
        ("Not checked", "quiet", verdict.not_checked),
    )
    return ties, [
        (heading, colour, [it for it in lines if it not in ties])
        for heading, colour, lines in sections
    ]


def progress(step: StepView) -> str:
    if step.state == "stopped" and step.problem:
        return step.problem
    if step.state == "running" and step.started_at:
        return f"running for {since(step.started_at)}"
    took = step.evidence and step.evidence.ended_at - step.evidence.started_at
    return label(step.state) + (f" · {span(took)}" if took else "")


def name_of(trial: Trial) -> str:
    if trial.purpose is Purpose.GATE:
        return f"Gate {', '.join(trial.subjects)}"
    return "Hidden tests" if trial.purpose else f"Checks on {trial.tree}"


def outcomes(trial: Trial) -> str:
    if trial.purpose is Purpose.GATE:
        return f"Exit status {trial.exit_status}."
    counts = Counter(result.outcome for result in trial.results)
    told = ", ".join(f"{counts[each]:,} {each}" for each in Outcome if counts[each]) or "none"
    status = f"Exit status {trial.exit_status}. " * (trial.commit is not None)
    return status + told + f"; the worst {_MOST_CHECKS}:" * (len(trial.results) > _MOST_CHECKS)


def worst_first(trial: Trial) -> list[Result]:
    return heapq.nsmallest(_MOST_CHECKS, trial.results, lambda each: -SEVERITY[each.outcome])
