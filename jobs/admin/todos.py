"""What the command line and Flower show of todos, beyond `once.todos`."""

from dataclasses import dataclass, replace
from datetime import datetime

from ...models.admin import todo_glimpses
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
from .step_states import standing


@dataclass(frozen=True, kw_only=True)
class StepView:
    """`state` is waiting, running, finished, failed, unknown, stopped or skipped.

    Checks and a verdict can have `passed`. A verifier that reported failures is `checks_failed`,
    or `finished` if they do not count.
    """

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

    def last_output(self, run_id: str, step: str, longest: int = 20_000) -> str:
        """The end of what a step has printed so far."""
        return todo_glimpses.last_output(self._database, run_id, step, longest)

    def to_follow_up(self, limit: int, after: str | None = None) -> tuple[int, list[Todo]]:
        """Failed todos whose follow-up nobody has started or cancelled: how many, and a page."""
        after = after and existing(self._database, after).key
        total, keys = todo_glimpses.to_follow_up(self._database, limit, after)
        return total, [self.summary(key) for key in keys]

    def titles(self, keys: list[str]) -> dict[str, str]:
        return todo_glimpses.titles(self._database, keys)

    def steps(self, run_id: str) -> list[StepView]:
        """The steps that have begun, in order, and then those that the run is known to owe."""
        found = evidence.whole_run(self._database, run_id)
        if found is None:
            return []
        run, todo, operations, rows = found
        [verdict] = (each.verdict for each in self.summary(todo.key).runs if each.id == run_id)

        views = []
        for operation in operations:
            its = (row for row in rows if (row.round, row.step) == operation[1:3])
            recorded = [evidence_of(todo, row) for row in its]
            state, problem, own = standing(
                operation, recorded, verdict, has_run_ended=run.ended_at is not None
            )
            is_over = operation.round < run.round or run.stage == Stage.QUEUED
            if is_over and not recorded and operation.state == State.SUCCEEDED:
                continue  # it only asked for its turn, or handed the run on
            if operation.step == Role.VALIDATOR and verdict and operation.round == run.round:
                state, problem = (
                    ("passed", None) if verdict.passed else ("failed", verdict.reasons[0])
                )
            began = operation.updated_at if state == "running" else operation.created_at
            ended = None if operation.state in LIVE_STATES else operation.updated_at
            views.append(
                StepView(
                    name=operation.step,
                    round=operation.round,
                    state=state,
                    key=operation.key,
                    attempt=operation.attempt,
                    started_at=own.started_at if own else began if operation.attempt else None,
                    ended_at=own.ended_at if own else ended,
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
