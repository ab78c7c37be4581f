"""A plan's way through the reviews mechanism. While it waits, the run exists in Postgres alone."""

from ....models import reviews
from ....models.pipelines import comments, runs, todos
from ....models.pipelines.runs import RunRecord, Stage
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.database import Database
from ....models.postgres.statement import Executor
from ....models.reviews import ReviewRecord
from ..judge.wording import sentence
from ..values import TodoState
from .dispatch import Dispatch

KIND = "todo"


class Plans:
    can_be_revised = True

    def __init__(self, database: Database, dispatch: Dispatch) -> None:
        self._database, self._dispatch = database, dispatch

    def submit(self, todo: TodoRecord, run: RunRecord, plan: str, timeout: float | None) -> None:
        with self._database.atomic() as transaction:
            if not self._is_unchanged(transaction, todo, run):
                return
            # If an operation with the same key has a review open, the run is mended after that.
            if review := reviews.open_next(transaction, todo.key, KIND, plan, timeout):
                waiting = run._replace(plan=plan, review_version=review.version)
                self._wait(transaction, todo, run, waiting)

    def reopen(self, todo: TodoRecord, run: RunRecord, reason: str) -> bool:
        """Gives approved work that could not start back to its reviewer."""
        with self._database.atomic() as transaction:
            if not self._is_unchanged(transaction, todo, run):
                return True
            if not reviews.reopen(transaction, todo.key, run.review_version or 0, reason):
                return False
            self._wait(transaction, todo, run, run._replace(approved_by=None))
            again = f"Version {run.review_version} of the plan is open for review again."
            comments.add(transaction, todo.id, f"{reason} {again}")
            return True

    def lock(self, executor: Executor, key: str) -> None:
        todos.read(executor, key, lock=True)

    def decided(self, executor: Executor, review: ReviewRecord) -> None:
        todo = todos.read(executor, review.key)
        if todo is None or todo.state != TodoState.AWAITING_REVIEW:
            return
        run = runs.of_todos(executor, [todo.id])[-1]
        data = {"by": review.decided_by, "version": review.version}
        if review.state in (TodoState.DENIED, TodoState.EXPIRED):
            runs.end(executor, run)
            todos.move(executor, todo, review.state, data)
            how = f"was denied by {review.decided_by}" if review.decided_by else "expired"
            why = f": {review.reason}" if review.reason else ""
            comments.add(executor, todo.id, sentence(f"Plan {review.version} {how}{why}"))
            return
        is_approved = review.state == "approved"
        resumed = run._replace(
            round=run.round + 1,
            stage=Stage.PREPARE.value,
            steps=[],
            approved_by=review.decided_by if is_approved else None,
            plan_feedback="" if is_approved else review.reason or "",
        )
        todos.move(executor, todo, TodoState.RUNNING.value, data)
        self._dispatch.advance(executor, todo, run, resumed)

    def _is_unchanged(self, executor: Executor, todo: TodoRecord, run: RunRecord) -> bool:
        self.lock(executor, todo.key)
        return runs.read(executor, run.id) == (run, todo)

    def _wait(self, executor: Executor, todo: TodoRecord, seen: RunRecord, to: RunRecord) -> None:
        runs.advance(
            executor, seen, to._replace(stage=Stage.REVIEW.value, steps=[], admitted=False)
        )
        data = {"run": to.id, "version": to.review_version}
        todos.move(executor, todo, TodoState.AWAITING_REVIEW.value, data)
