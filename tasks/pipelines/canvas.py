"""A run's steps as a Celery canvas."""

from typing import Any

from celery import Signature, chain, chord

from ...jobs.pipelines.evidence import Role
from ...jobs.pipelines.flow.dispatch import Canvas, StepCall
from ...jobs.pipelines.pipeline import Pipeline
from ..messages import routes
from ..names import step_task_name

# After the soft limit, which lets a step record where it hung.
_HARD_LIMIT_GRACE = 5


def signature_of(app: Any, canvas: Canvas) -> Signature:
    together = [_step(app, call, canvas) for call in canvas.together]
    then = [_step(app, call, canvas) for call in canvas.then]
    if not together:
        return then[0]
    return chord(together, chain(*then, app=app), app=app)


def queue_of(app: Any, pipeline: Pipeline) -> str:
    options = {"queue": pipeline.queue} if pipeline.queue else {}
    routed = app.amqp.router.route(options, step_task_name(Role.WORKER, pipeline.effect))
    return str(routes.destination(app, routed)[0] or app.conf.task_default_queue)


def _step(app: Any, call: StepCall, canvas: Canvas) -> Signature:
    role, pipeline = Role.of(call.step), canvas.pipeline
    options: dict[str, Any] = {"queue": canvas.queue} if canvas.queue else {}
    if pipeline and (limit := pipeline.time_limit):
        options |= {"soft_time_limit": limit, "time_limit": limit + _HARD_LIMIT_GRACE}
    effect = pipeline.effect if pipeline and role is Role.WORKER else None
    # Immutable: a step learns of the others from Postgres, never from the chord's arguments.
    return app.signature(step_task_name(role, effect), tuple(call), immutable=True, options=options)
