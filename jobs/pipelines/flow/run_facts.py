"""Reads from Postgres what a run's steps have done. No Celery message has a say in it."""

from ....models import reviews
from ....models.pipelines.evidence import StepOperation, WholeRun
from ....models.pipelines.runs import RunRecord
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.statement import Executor
from ....models.states import State
from ..evidence import Recorded, Role
from ..judge.judge import RunFacts, StepRecord
from ..judge.wording import count
from ..storage import evidence_of


def gather(executor: Executor, whole: WholeRun) -> RunFacts:
    run, todo, rows = whole.run, whole.todo, whole.evidence
    operations = {each.step: each for each in whole.operations if each.round == run.round}
    history = [evidence_of(todo, row) for row in rows]
    found = {
        (row.step, row.attempt): each
        for row, each in zip(rows, history, strict=True)
        if row.round == run.round
    }
    steps = []
    for name in (Role.PREPARE.value, *run.steps):
        operation = operations.get(name)
        latest = found.get((name, operation.attempt)) if operation else None
        steps.append(_step(name, operation, latest))
    return RunFacts(
        todo.key,
        todo.pipeline,
        run.id,
        steps,
        history=history,
        approval=_approval(executor, todo, run),
    )


def _step(name: str, operation: StepOperation | None, found: Recorded | None) -> StepRecord:
    if operation is None:
        return StepRecord(name, problem="did not run")
    if operation.state == State.SUCCEEDED:
        return StepRecord(name, operation.attempt, found)
    cause = (found and found.problem) or f"did not finish ({operation.error or operation.state})"
    if operation.state == State.OUTCOME_UNKNOWN:
        problem = (
            f"{cause}. Its outcome is unknown: it may have had its effect, so nothing runs it "
            f"again. Find out, and settle the operation {operation.key}"
        )
        return StepRecord(name, problem=problem, is_unknown=True)
    if operation.attempt > 1:
        cause += f", after {count(operation.attempt, 'attempt')}"
    return StepRecord(name, problem=cause)


def _approval(executor: Executor, todo: TodoRecord, run: RunRecord) -> str | None:
    """Who approved the very plan that the workers are given."""
    review = reviews.read(executor, todo.key, run.review_version) if run.review_version else None
    if review is None or review.state != "approved" or review.subject != run.plan:
        return None
    return f"Version {review.version} of the plan was approved by {review.decided_by}."
