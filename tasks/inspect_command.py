"""`celery inspect onceproof`. Every `celery` call imports this module, so it stays light."""

import time
from contextlib import suppress
from typing import Any

from celery.worker import state
from celery.worker.control import inspect_command

from .names import APP_ATTRIBUTE, PACK_TASK

COMMAND = "onceproof"


@inspect_command(name=COMMAND)
def report(panel: Any) -> dict[str, Any]:
    """Show the leases that each worker holds, and how its loops are doing."""
    # It runs on the consumer's thread, so it asks no server.
    step = getattr(panel.consumer.controller, "onceproof", None)
    if step is None:
        return {"error": "This worker's app has no Onceproof."}
    from .pipelines.steps import StepTask
    from .task import OnceTask

    once = getattr(panel.app, APP_ATTRIBUTE)
    heartbeats = once._runtime.guard.heartbeats.peek()
    return {
        "schema": once._settings.schema_name,
        "installation": once._runtime.database._installation,
        "lease_ttl": once._settings.lease_ttl,
        "leases": [lease for request in _active_requests() for lease in _leases_of(request)],
        "loops": {**step.report(), **(heartbeats.report() if heartbeats else {})},
        "tasks": sorted(
            name
            for name, task in panel.app.tasks.items()
            if isinstance(task, OnceTask) and not isinstance(task, StepTask)
        ),
        "pipelines": sorted(once._pipelines.all()),
        "queues": sorted(queue.name for queue in panel.consumer.task_consumer.queues),
    }


def _active_requests() -> list[Any]:
    while True:
        with suppress(RuntimeError):  # a thread of the pool changed the set while it was read
            return [request for request in state.active_requests if hasattr(request, "token")]


def _leases_of(request: Any) -> list[dict[str, Any]]:
    from .messages.envelope import KEY_HEADER, is_from_outbox

    task, headers = request.type, request.request_dict
    try:
        if task == PACK_TASK:
            task, members = request.args
            calls = [(key, task_id) for key, task_id, *_ in members]
        elif is_from_outbox(headers):
            calls = [(headers[KEY_HEADER], request.id)]
        else:
            given = (request.args, request.kwargs, headers.get(KEY_HEADER), request.id)
            calls = [(request.task._definition.key_of(*given), request.id)]
    except Exception:  # the guard refuses such a call before it takes a lease
        return []
    seconds = round(time.time() - (request.time_start or time.time()), 1)
    held = {"task": task, "pid": request.worker_pid, "seconds": seconds}
    return [{"key": key, "task_id": task_id, **held} for key, task_id in calls]
