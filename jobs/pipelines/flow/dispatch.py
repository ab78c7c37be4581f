"""Which steps a run needs next, on their way through the outbox."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from ....models.pipelines import runs
from ....models.pipelines.runs import NewRun, RunRecord, Stage
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.statement import Executor
from ..evidence import Role
from ..pipeline import Pipeline
from ..registry import Registry

# No pipeline's name has this, so a worker of the first release leaves such a step to another.
_FENCE = "+"


class StepCall(NamedTuple):
    """All that a step's message carries. It names a pipeline, and never a command."""

    address: str
    run_id: str
    round: int
    step: str

    @property
    def pipeline(self) -> str:
        return str(self.address).removesuffix(_FENCE)

    @property
    def key(self) -> str:
        return runs.step_key(self.run_id, self.round, self.step)


class Canvas(NamedTuple):
    """Steps that run side by side, and then steps that run in turn."""

    together: list[StepCall]
    then: list[StepCall]
    queue: str | None
    # None in a process that only adds todos or decides reviews.
    pipeline: Pipeline | None


def new_id() -> str:
    return secrets.token_hex(8)


class Dispatch:
    def __init__(self, registry: Registry, publish: Callable[[Executor, Canvas], None]) -> None:
        self._registry, self._publish = registry, publish

    def begin(
        self, executor: Executor, todo: TodoRecord, feedback: str = "", of: RunRecord | None = None
    ) -> RunRecord:
        """A todo's first run. With `of`, it judges that run's work again."""
        pipeline = self._registry.get(todo.pipeline)
        new = NewRun(new_id(), todo.id, 1, None, feedback)
        if pipeline:
            new = new._replace(queue=pipeline.queue, fenced=pipeline.is_fenced)
        if of:
            new = new._replace(
                adopts=True,
                branch=of.branch,
                base_commit=of.base_commit,
                start_commit=of.head_commit,
            )
        return self.start(executor, todo, new)

    def start(self, executor: Executor, todo: TodoRecord, new: NewRun) -> RunRecord:
        run = runs.insert(executor, new)
        self.send(executor, todo, run)
        return run

    def advance(self, executor: Executor, todo: TodoRecord, seen: RunRecord, to: RunRecord) -> None:
        """Moves the run and sends its next steps, unless someone else has. Call it atomically."""
        if runs.advance(executor, seen, to):
            self.send(executor, todo, to)

    def send(self, executor: Executor, todo: TodoRecord, run: RunRecord) -> None:
        """Safe to repeat: under fresh Celery ids, finished steps replay from their receipts."""
        together, then = [], [Role.VALIDATOR.value]
        if run.stage == Stage.PREPARE:
            then = [Role.PREPARE.value]
        elif run.stage == Stage.PLAN:
            then = [Role.PLANNER.value]
        elif run.stage == Stage.WORK:
            together, then = run.steps[:-1], [run.steps[-1], *then]
        elif run.stage == Stage.LAND:
            together = run.steps
        address = todo.pipeline + (_FENCE if run.fenced else "")
        pipeline = self._registry.get(todo.pipeline)
        canvas = Canvas(
            [StepCall(address, run.id, run.round, step) for step in together],
            [StepCall(address, run.id, run.round, step) for step in then],
            pipeline.queue if pipeline else run.queue,
            pipeline,
        )
        self._publish(executor, canvas)
