"""Tries a pipeline on its base, with no todo, and says what a todo would meet."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from ...config.pipeline_file import ProofKind
from ..errors import InvalidCall
from .checkouts.workspace import Workspace
from .checkouts.worktree import Worktree
from .evidence import FAILURES, Findings, Outcome, merge
from .flow.dispatch import new_id
from .judge.wording import listing, sentence, short
from .pipeline import Pipeline
from .runner import CannotStart, Order
from .values import Assignment, Todo, TodoState


@dataclass
class Rehearsal:
    """`problems` would fail every todo. The other lists hold sentences too, or tests' ids."""

    commit: str | None = None
    lands_on: str | None = None
    passed: int = 0
    skipped: int = 0
    failing: list[str] = field(default_factory=list)
    unsteady: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def rehearse(pipeline: Pipeline, workspace: Workspace, log: Callable[[str], None]) -> Rehearsal:
    """Writes nothing to Postgres or to the repository."""
    if not pipeline.proof.in_repository:
        raise InvalidCall(f"{pipeline.name!r} is a pipeline of Python functions, with no base.")
    todo_id, now, found = new_id(), datetime.now(UTC), Rehearsal()
    todo = Todo(
        id=todo_id,
        key=f"check:{todo_id}",
        title=f"Check the pipeline {pipeline.name}",
        pipeline=pipeline.name,
        state=TodoState.RUNNING,
        created_at=now,
        updated_at=now,
    )
    assignment = Assignment(todo=todo, params={}, run_id=todo_id)
    order = Order(assignment=assignment, proof=pipeline.proof, log=log)
    try:
        prepared = pipeline.runner.prepare(order)
        found.commit, found.lands_on = prepared.base_commit, prepared.lands_on
        baseline = pipeline.runner.baseline(replace(order, base_commit=found.commit))
        _read(baseline, pipeline, found)
    except CannotStart as error:
        found.problems.append(sentence(f"A todo could not start: {error}"))
    finally:
        Worktree(workspace, todo_id).discard()
    redactor = pipeline.runner.redactor()
    for lines in (found.failing, found.unsteady, found.problems, found.notes):
        lines[:] = map(redactor, lines)
    return found


def _read(baseline: Findings, pipeline: Pipeline, found: Rehearsal) -> None:
    kind, on_base = pipeline.proof.kind, f"On the base {short(found.commit)}"
    trials = baseline.trials
    if problem := baseline.problem or next((each.problem for each in trials if each.problem), None):
        found.problems.append(sentence(f"{on_base}, the verifier {problem}"))
        return
    every = [result for trial in trials for result in trial.results]
    results, ever_passed = merge(every), {e.id for e in every if e.outcome is Outcome.PASSED}
    failed = [each.id for each in results if each.outcome in FAILURES]
    found.passed = sum(each.outcome is Outcome.PASSED for each in results)
    found.skipped = sum(each.outcome is Outcome.SKIPPED for each in results)
    found.failing = [test for test in failed if test not in ever_passed]
    found.unsteady = [test for test in failed if test in ever_passed]

    status = next((trial.exit_status for trial in trials if trial.exit_status), 0)
    if status and results and not failed:
        found.problems.append(
            f"{on_base}, the verifier exits {status}, and its report has no failure to explain it."
        )
    if not found.passed:
        blind = f"{on_base}, no test passes, so no regression could be seen."
        (found.problems if kind is ProofKind.NO_REGRESSION else found.notes).append(blind)
    if found.failing:
        then = "A todo must mend" if kind is ProofKind.CHECKS else "A todo may leave"
        found.notes.append(f"{then} what fails already: {listing(found.failing)}.")
    if found.unsteady:
        found.notes.append(f"Passing only at times: {listing(found.unsteady)}.")
    if not pipeline.proof.sandboxed:
        found.notes.append("Its commands are not sandboxed.")
    if pipeline.proof.gates:
        found.notes.append(f"Gates, which run only on work: {listing(pipeline.proof.gates)}.")
