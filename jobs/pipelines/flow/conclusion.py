"""Ends a run. Its verdict commits with `done`, the next run, or `failed` and a follow-up."""

from ....models.pipelines import comments, runs, todos, verdicts
from ....models.pipelines.runs import NewRun, RunRecord
from ....models.pipelines.todos import NewTodo, TodoRecord
from ....models.postgres.database import Database
from ....models.postgres.statement import Executor
from ...definitions.keys import LONGEST_KEY
from ..pipeline import Pipeline
from ..storage import dump_verdict, todo_of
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
        may_retry: bool = False,
        afresh: bool = False,
        landed_on: str | None = None,
    ) -> None:
        """Does nothing if the run has ended meanwhile, as when its todo was cancelled.

        With `afresh`, a next run starts from the base as it then stands, without this one's work.
        """
        with self._database.atomic() as transaction:
            todo = todos.read(transaction, todo.key, lock=True) or todo
            if run.held_verdict and not landed_on and self.cancel_if_asked(transaction, todo, run):
                return
            if not runs.end(transaction, run, run.head_commit, landed_on):
                return
            if todo.state == TodoState.OPEN:  # its first step was lost before it had its turn
                todo = todos.move(transaction, todo, TodoState.RUNNING.value) or todo
            verdicts.append(transaction, todo.key, run.id, verdict.passed, dump_verdict(verdict))
            data = {
                "run": run.id,
                "repo": pipeline.repo,
                "base": todo_of(todo).base or pipeline.base,
                "branch": run.branch if run.head_commit or run.start_commit else None,
                "commit": run.head_commit,
                "landed_on": landed_on,
            }
            if verdict.passed:
                comments.add(transaction, todo.id, f"Run {run.number} passed.\n{verdict}")
                todos.move(transaction, todo, TodoState.DONE.value, data)
                return
            comments.add(transaction, todo.id, f"Run {run.number} failed.\n{verdict}")
            if may_retry and run.number < pipeline.max_runs and todo.rejudging is None:
                self._dispatch.start(transaction, todo, _next_run(run, verdict, afresh))
            else:
                follow_up = _follow_up(transaction, todo, run, verdict)
                todos.move(transaction, todo, TodoState.FAILED.value, data, follow_up)

    def cancel_if_asked(
        self, executor: Executor, todo: TodoRecord, seen: RunRecord, note: str = " Nothing landed."
    ) -> bool:
        """Cancelling a todo that is landing has to wait until the push is known not to be made."""
        todo = todos.read(executor, todo.key, lock=True) or todo
        run, _ = runs.read(executor, seen.id) or (seen, todo)
        if run.cancelled_by is None:
            return False
        if runs.end(executor, seen, run.head_commit):
            cancel(executor, todo, run.cancelled_by or None, note)
        return True


def cancel(executor: Executor, todo: TodoRecord, by: str | None, note: str) -> None:
    todos.move(executor, todo, TodoState.CANCELLED.value, {"by": by})
    comments.add(executor, todo.id, (f"Cancelled by {by}." if by else "Cancelled.") + note)


def _reasons(verdict: Verdict) -> str:
    return "\n".join(f"- {reason}" for reason in verdict.reasons)


def _next_run(run: RunRecord, verdict: Verdict, afresh: bool) -> NewRun:
    """It goes on from this run's work, against the same base, and from the same decision."""
    note = "\nThis run starts again from the base as it now stands." if afresh else ""
    return NewRun(
        new_id(),
        run.todo_id,
        run.number + 1,
        run.queue,
        feedback=f"Run {run.number} failed:\n{_reasons(verdict)}{note}",
        plan=run.plan,
        plan_feedback=run.plan_feedback,
        review_version=run.review_version,
        approved_by=run.approved_by,
        branch=run.branch,
        base_commit=None if afresh else run.base_commit,
        start_commit=None if afresh else run.head_commit or run.start_commit,
        admitted=True,
        lands_on=None if afresh else run.lands_on,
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
