"""Sends a failed request's errbacks. It is called while a plan is being made."""

from collections.abc import Sequence
from typing import Any

from celery import group

from ..messages import routes
from ..names import ERRBACK_TASK
from ..patches.canvas import is_called_in_place
from ..patches.tasks import registered
from ..task import OnceTask
from . import failures


def send(app: Any, errback: Any, failure: Sequence[Any], key: str | None) -> None:
    request = failure[0]
    errback = app.signature(errback)
    task = registered(app, errback["task"])
    origin = {"parent_id": request.id, "root_id": request.root_id or request.id}
    if not is_called_in_place(app.backend, errback, task):
        group([errback], app=app).apply_async((request.id,), **origin)
        return
    data = failures.as_data(app, failure, key)
    headers = {failures.ERRBACK_HEADER: True}
    if not isinstance(task, OnceTask):
        helper = app.tasks[ERRBACK_TASK]
        helper.apply_async((*data, errback), headers=headers, **origin, **here(app))
    elif errback.immutable:
        errback.apply_async(**origin)
    else:
        headers |= errback.options.get("headers") or {}
        errback.apply_async(data, headers=headers, **origin)


def here(app: Any) -> dict[str, Any]:
    """Options for the queue of the task that is running, which workers like this one serve."""
    task = app.current_task
    route = (task and task.request.delivery_info) or {}
    queue = routes.queue_behind(app, route.get("exchange") or "", route.get("routing_key") or "")
    return {"queue": queue} if queue in app.amqp.queues else {}
