"""The step tasks. Every app registers them, so this stays light."""

import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.exceptions import Ignore, TaskPredicate

from ...jobs.definitions.policy import Effect
from ...jobs.errors import OnceproofError, Unavailable
from ...jobs.execution.context import current_operation
from ..names import step_task_name
from ..task import OnceTask

if TYPE_CHECKING:
    from ...jobs.pipelines.flow.dispatch import StepCall
    from ...jobs.pipelines.pipeline import Pipeline
    from .wiring import Pipelines

logger = logging.getLogger("onceproof")

_SKIPPED = {"skipped": "its run has ended"}
_ROLES = ("prepare", "planner", "worker", "baseline", "verifier", "validator", "lander")
# The file may be edited at any moment, and a step keeps to the pipeline that it first saw.
_known: "ContextVar[Pipeline | None]" = ContextVar("onceproof_pipeline", default=None)


class StepTask(OnceTask):
    """Returns however its step ends, so that the chord completes and the validator runs."""

    pipelines: "Callable[[], Pipelines]"
    always_returns = True

    def __call__(self, pipeline: str, run_id: str, round_: int, step: str) -> Any:
        pipelines = self.pipelines()
        call = pipelines.call(pipeline, run_id, round_, step)
        known = pipelines.registry.get(call.pipeline)
        if known is None:
            self._turn_away_unless_over(pipelines, call)
        seen = _known.set(known)
        try:
            receipt, succeeded = super().__call__(*call), True
        except TaskPredicate:
            raise
        except Exception:
            if not pipelines.progress.has_ended(call):
                raise
            # The error is on the operation and in the evidence, without its secrets.
            receipt, succeeded = {"step": step, "ok": False}, False
        finally:
            _known.reset(seen)
        try:
            if known:
                pipelines.progress.after(known, call, succeeded=succeeded)
                if step in ("validator", "planner"):
                    pipelines.turns.run_once()
        except Unavailable as error:
            logger.warning("Run %s goes on when it is mended: %s", run_id, error)
        return receipt

    def _turn_away_unless_over(self, pipelines: "Pipelines", call: "StepCall") -> None:
        with suppress(OnceproofError):  # the run waits all the same
            if pipelines.has_ended(call):
                return
            pipelines.turn_away(call, self.request.id, self.request.hostname)
        logger.warning(
            "This worker has no pipeline %r. Its run waits for one that has.", call.pipeline
        )
        raise Ignore


def register(app: Any, pipelines: "Callable[[], Pipelines]") -> None:
    """Waits until the app is complete, since its own task class may still be set, as in Flask."""
    if app.finalized:
        _define_tasks(pipelines, app)
    else:
        app.on_after_finalize.connect(partial(_define_tasks, pipelines), weak=False)


def _define_tasks(pipelines: "Callable[[], Pipelines]", sender: Any, **_: Any) -> None:
    base = type(
        "StepTask",
        (StepTask, sender.Task),
        {"abstract": True, "pipelines": staticmethod(pipelines)},
    )
    kinds: list[tuple[str, Effect | None]] = [(role, None) for role in _ROLES]
    for role, effect in kinds + [("worker", effect) for effect in Effect]:
        sender.task(
            name=step_task_name(role, effect),
            base=base,
            bind=True,
            shared=False,
            ignore_result=False,
            key="run:{run_id}:{round_}:{step}",
            # The other steps change nothing outside their run, so a lost one is simply run again.
            effect=(effect or Effect.IDEMPOTENT).value,
            key_window=None,
            # A step that was quick says nothing of the next, which may run a command.
            batch=1,
            max_retries=2,
            default_retry_delay=0,
            autoretry_for=(),
        )(_validate if role == "validator" else _attempt)


def _attempt(task: StepTask, pipeline: str, run_id: str, round_: int, step: str) -> Any:
    pipelines = task.pipelines()
    call = pipelines.call(pipeline, run_id, round_, step)
    if (known := _known.get()) is None:
        return _SKIPPED
    return pipelines.attempt(known, call, current_operation().attempt).run()


def _validate(task: StepTask, pipeline: str, run_id: str, round_: int, step: str) -> Any:
    pipelines = task.pipelines()
    call = pipelines.call(pipeline, run_id, round_, step)
    if (known := _known.get()) is None:
        return _SKIPPED
    return pipelines.validation.run(known, call)
