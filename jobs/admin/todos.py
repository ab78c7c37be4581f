"""What the command line and Flower show of todos, beyond `once.todos`."""

from dataclasses import dataclass, replace
from datetime import datetime

from ...models.pipelines import evidence, run_output, runs, todos
from ...models.pipelines.run_output import Piece
from ...models.pipelines.runs import Stage
from ...models.postgres.database import Database
from ...models.states import LIVE_STATES, State
from ..pipelines.evidence import Recorded, Role
from ..pipelines.flow.unserved import Holdup, holdup_of
from ..pipelines.storage import each_todo, evidence_of, whole_todos
from ..pipelines.todos import existing, find
from ..pipelines.values import Todo


@dataclass(frozen=True, kw_only=True)
class StepView:
    """`state` is waiting, running, passed, failed, unknown or skipped."""

    name: str
    round: int
    state: str
    key: str  # of the step's operation
    attempt: int = 0
    started_at: datetime | None = None
    ended_at: datetime | None = None
    problem: str | None = None
    evidence: Recorded | None = None


class Inspection:
    def __init__(self, database: Database) -> None:
        self._database = database

    def summaries(
        self,
        state: str | None = None,
        pipeline: str | None = None,
        since: datetime | None = None,
        limit: int = 100,
        after: str | None = None,
        search: str | None = None,
    ) -> list[Todo]:
        """Like `once.todos.list`, without what can be large: requests, comments and evidence."""
        found = find(self._database, state, pipeline, since, limit, after, search)
        return [
            replace(
                todo,
                body="",
                params={},
                must_pass=[],
                may_break=[],
                comments=[],
                runs=[replace(run, plan=None) for run in todo.runs],
            )
            for todo in each_todo(self._database, found, with_evidence=False)
        ]

    def summary(self, key: str) -> Todo:
        return whole_todos(self._database, [existing(self._database, key)], with_evidence=False)[0]

    def holdup(self, key: str) -> Holdup | None:
        return holdup_of(self._database, key)

    def counts(self) -> dict[tuple[str, str], int]:
        """How many todos there are, by pipeline and state."""
        return todos.counts(self._database)

    def output(self, key: str, after: int = 0, limit: int = 200) -> list[Piece]:
        """What the todo's steps have printed after a cursor, redacted, over all its runs."""
        return run_output.after(self._database, existing(self._database, key).id, after, limit)

    def steps(self, run_id: str) -> list[StepView]:
        """The steps that have begun, in order, and then those that the run is known to owe."""
        found = evidence.whole_run(self._database, run_id)
        if found is None:
            return []
        run, todo, operations, rows = found
        recorded = {(row.round, row.step, row.attempt): row for row in rows}
        [verdict] = (each.verdict for each in self.summary(todo.key).runs if each.id == run_id)

        views = []
        for operation in operations:
            row = recorded.get((operation.round, operation.step, operation.attempt))
            own = evidence_of(todo, row) if row else None
            is_over = operation.round < run.round or run.stage == Stage.QUEUED
            if is_over and own is None and operation.state == State.SUCCEEDED:
                continue  # it only asked for its turn, or handed the run on
            if operation.step == Role.VALIDATOR and verdict and operation.round == run.round:
                state, problem = (
                    ("passed", None) if verdict.passed else ("failed", verdict.reasons[0])
                )
            elif operation.state == State.CANCELLED and not operation.attempt:
                state, problem = "skipped", None
            else:
                state, problem = _standing(operation.state, operation.error, own)
            views.append(
                StepView(
                    name=operation.step,
                    round=operation.round,
                    state=state,
                    key=operation.key,
                    attempt=operation.attempt,
                    started_at=operation.created_at if operation.attempt else None,
                    ended_at=None if operation.state in LIVE_STATES else operation.updated_at,
                    problem=problem,
                    evidence=own,
                )
            )
        owed = [*([] if run.stage == Stage.LAND else [Role.PREPARE.value]), *run.steps]
        owed += (
            [Role.VALIDATOR.value] if run.stage in (Stage.WORK, Stage.VALIDATE, Stage.LAND) else []
        )
        begun = {operation.key for operation in operations}
        for name in owed:
            if (key := runs.step_key(run_id, run.round, name)) not in begun:
                state = "skipped" if run.ended_at else "waiting"
                views.append(StepView(name=name, round=run.round, state=state, key=key))
        return views


def _standing(state: str, error: str | None, own: Recorded | None) -> tuple[str, str | None]:
    if state in LIVE_STATES:
        return "running" if state == State.RUNNING else "waiting", error
    problem = (own and own.problem) or error
    if state != State.SUCCEEDED:
        return "unknown" if state == State.OUTCOME_UNKNOWN else "failed", problem
    if own is None:
        return "skipped", None
    if own.succeeded and Role.of(own.step) is Role.WORKER and not own.delivered:
        return "failed", "delivered nothing, or only a placeholder"
    return ("passed", None) if own.succeeded else ("failed", problem)
