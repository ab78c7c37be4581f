"""Wires one app's pipelines to its database, its outbox and its sweeper."""

from functools import partial
from typing import Any

from ...config.settings import Settings
from ...jobs.admin.retention import Retention
from ...jobs.admin.todos import Inspection
from ...jobs.base.sweeper import Chore
from ...jobs.base.text import storable
from ...jobs.pipelines.checkouts.clean_up import CleanUp
from ...jobs.pipelines.flow import unserved
from ...jobs.pipelines.flow.advance import Progress
from ...jobs.pipelines.flow.conclusion import Conclusion
from ...jobs.pipelines.flow.dispatch import Canvas, Dispatch, StepCall
from ...jobs.pipelines.flow.landing import Landing
from ...jobs.pipelines.flow.plan_review import Plans
from ...jobs.pipelines.flow.step import StepAttempt
from ...jobs.pipelines.flow.stranded import StrandedRuns
from ...jobs.pipelines.flow.turns import Turns
from ...jobs.pipelines.flow.validate import Validation
from ...jobs.pipelines.intake import Intake
from ...jobs.pipelines.pipeline import Pipeline
from ...jobs.pipelines.registry import Registry
from ...jobs.pipelines.todos import Todos
from ...models.pipelines import runs
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ..canvases.canvases import Canvases
from .canvas import queue_of, signature_of
from .from_file import workspace_of


class Pipelines:
    call = StepCall

    def __init__(
        self,
        app: Any,
        settings: Settings,
        database: Database,
        canvases: Canvases,
        registry: Registry,
        retention: Retention,
    ) -> None:
        self._app, self._settings = app, settings
        self._database, self._canvases = database, canvases
        self._dispatch = Dispatch(registry, self._publish)
        conclusion = Conclusion(database, self._dispatch)
        landing = Landing(database, self._dispatch, conclusion)
        self.registry = registry
        self.intake = Intake(registry, self._dispatch, settings)
        self.turns = Turns(database, registry, self._dispatch)
        self.plans = Plans(database, self._dispatch)
        self.progress = Progress(database, self._dispatch, self.plans, conclusion, landing)
        self.validation = Validation(database, self.plans, conclusion, landing)
        self.todos = Todos(database, self.intake, self._dispatch, settings, retention.forget_todo)
        self.inspection = Inspection(database)

    def attempt(self, pipeline: Pipeline, call: StepCall, number: int) -> StepAttempt:
        limit = self._settings.max_output_bytes
        return StepAttempt(self._database, self.registry, self.turns, pipeline, call, number, limit)

    def turn_away(self, call: StepCall, task_id: str, worker: str) -> None:
        known, ttl = self.registry.all(), self._settings.lease_ttl
        unserved.turn_away(self._database, call, task_id, worker, known, ttl)

    def has_ended(self, call: StepCall) -> bool:
        """Whether its run has, so that no worker needs the pipeline to answer the step."""
        found = runs.read(self._database, storable(str(call.run_id)))
        return found is None or found[0].ended_at is not None

    def chores(self, period: float) -> list[Chore]:
        queue, ttl = partial(queue_of, self._app), self._settings.lease_ttl
        stranded = StrandedRuns(self._database, self.registry, self._dispatch, queue, ttl)
        clean_up = CleanUp(self._database, workspace_of(self._settings))
        return [
            Chore("stranded runs", period, stranded.run_once),
            Chore("waiting todos", period, self.turns.run_once),
            Chore("pipeline file", period, self.registry.check_edit),
            Chore("worktree clean-up", period, clean_up.run_once),
        ]

    def _publish(self, executor: Executor, canvas: Canvas) -> None:
        self._canvases.publish(executor, signature_of(self._app, canvas))
