"""Ends a run. Its verdict commits with `done`, the next run, or `failed` and a follow-up."""

from ....models.pipelines import comments, runs, todos, verdicts
from ....models.pipelines.runs import NewRun, RunRecord
from ....models.pipelines.todos import NewTodo, TodoRecord
from ....models.postgres.database import Database
from ....models.postgres.statement import Executor
from ...definitions.keys import LONGEST_KEY
from ..pipeline import Pipeline
from ..storage import dump_verdict
from ..values import TodoState
from ..verdict import Verdict
from .dispatch import Dispatch, new_id


class Conclusion:
    def __init__(self, database: Database, dispatch: Dispatch) -> None:
        self._database, self._dispatch = database, dispatch

    def record(
        self,
        pipeline: Pipeline,
        todo: TodoRecord,
        run: RunRecord,
        verdict: Verdict,
        *,
        may_retry: bool,
    ) -> None:
        """Does nothing if the run has ended meanwhile, as when its todo was cancelled."""
        with self._database.atomic() as transaction:
            todos.read(transaction, todo.key, lock=True)
            if not runs.end(transaction, run, run.head_commit):
                return
            verdicts.append(transaction, todo.key, run.id, verdict.passed, dump_verdict(verdict))
            data = {
                "run": run.id,
                "repo": pipeline.repo,
                "base": pipeline.base,
                "branch": run.branch if run.head_commit or run.start_commit else None,
                "commit": run.head_commit,
            }
            if verdict.passed:
                comments.add(transaction, todo.id, f"Run {run.number} passed.\n{verdict}")
                todos.move(transaction, todo, TodoState.DONE.value, data)
                return
            comments.add(transaction, todo.id, f"Run {run.number} failed.\n{verdict}")
            if may_retry and run.number < pipeline.max_runs:
                self._dispatch.start(transaction, todo, _next_run(run, verdict))
            else:
                follow_up = _follow_up(transaction, todo, run, verdict)
                todos.move(transaction, todo, TodoState.FAILED.value, data, follow_up)


def _reasons(verdict: Verdict) -> str:
    return "\n".join(f"- {reason}" for reason in verdict.reasons)


def _next_run(run: RunRecord, verdict: Verdict) -> NewRun:
    """It goes on from this run's work, against the same base, and from the same decision."""
    return NewRun(
        new_id(),
        run.todo_id,
        run.number + 1,
        run.queue,
        feedback=f"Run {run.number} failed:\n{_reasons(verdict)}",
        plan=run.plan,
        plan_feedback=run.plan_feedback,
        review_version=run.review_version,
        approved_by=run.approved_by,
        branch=run.branch,
        base_commit=run.base_commit,
        start_commit=run.head_commit or run.start_commit,
    )


def _follow_up(executor: Executor, todo: TodoRecord, run: RunRecord, verdict: Verdict) -> str:
    """The same request again, which nothing routes until someone starts it."""
    key = f"{todo.key}:follow-up"
    title = todo.title if todo.follows else f"Follow up: {todo.title}"
    new = NewTodo(new_id(), key, title, todo.pipeline, TodoState.OPEN.value, todo.request, todo.key)
    if len(key) > LONGEST_KEY or not todos.insert(executor, new):
        new = new._replace(key=f"follow-up:{new.id}")
        todos.insert(executor, new)
    where = f" Its work is on the branch {run.branch}." if run.head_commit else ""
    comments.add(executor, new.id, f"The todo {todo.key} failed.{where}\n{_reasons(verdict)}")
    return new.key
