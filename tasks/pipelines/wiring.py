"""Wires one app's pipelines to its database, its outbox and its sweeper."""

from functools import partial
from typing import Any

from ...config.settings import Settings
from ...jobs.admin.retention import Retention
from ...jobs.admin.todos import Inspection
from ...jobs.base.sweeper import Chore
from ...jobs.outbox.broker import Broker
from ...jobs.pipelines.checkouts.clean_up import CleanUp
from ...jobs.pipelines.flow import unserved
from ...jobs.pipelines.flow.advance import Progress
from ...jobs.pipelines.flow.conclusion import Conclusion
from ...jobs.pipelines.flow.dispatch import Canvas, Dispatch, StepCall
from ...jobs.pipelines.flow.plan_review import Plans
from ...jobs.pipelines.flow.stalled import StalledRuns
from ...jobs.pipelines.flow.step import StepAttempt
from ...jobs.pipelines.flow.validate import Validation
from ...jobs.pipelines.pipeline import Registry
from ...jobs.pipelines.todos import Todos
from ...models.outbox import Message
from ...models.postgres.database import Database
from ..sending.compose import Composer
from .canvas import queue_of, signature_of
from .from_file import workspace_of


class Pipelines:
    call = StepCall

    def __init__(
        self,
        app: Any,
        settings: Settings,
        database: Database,
        composer: Composer,
        registry: Registry,
        retention: Retention,
    ) -> None:
        self._app, self._settings = app, settings
        self._database, self._composer = database, composer
        self._dispatch = Dispatch(registry, self._message)
        conclusion = Conclusion(database, self._dispatch)
        self.registry = registry
        self.plans = Plans(database, self._dispatch)
        self.progress = Progress(database, self._dispatch, self.plans, conclusion)
        self.validation = Validation(database, self.plans, conclusion)
        self.todos = Todos(database, registry, self._dispatch, settings, retention.forget_todo)
        self.inspection = Inspection(database)

    def attempt(self, call: StepCall, number: int) -> StepAttempt:
        pipeline = self.registry.all()[call.pipeline]
        return StepAttempt(self._database, pipeline, call, number, self._settings.max_output_bytes)

    def turn_away(self, call: StepCall, worker: str) -> None:
        run_id, pipeline = str(call.run_id), str(call.pipeline)
        unserved.turn_away(self._database, run_id, pipeline, worker, self.registry.all())

    def chores(self, broker: Broker, period: float) -> list[Chore]:
        queue = partial(queue_of, self._app)
        ttl = self._settings.lease_ttl
        stalled_runs = StalledRuns(
            self._database, self.registry, self._dispatch, broker, queue, ttl
        )
        clean_up = CleanUp(self._database, workspace_of(self._settings))
        return [
            Chore("stalled runs", period, stalled_runs.run_once),
            Chore("worktree clean-up", period, clean_up.run_once),
        ]

    def _message(self, canvas: Canvas) -> Message:
        return self._composer.plain(signature_of(self._app, canvas)).message
