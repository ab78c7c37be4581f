"""`celery inspect onceproof`. Every `celery` call imports this module, so it stays light."""

import time
from typing import Any

from celery.worker.control import inspect_command

COMMAND = "onceproof"


@inspect_command(name=COMMAND)
def report(panel: Any) -> dict[str, Any]:
    """Show the leases that each worker holds, and how its loops are doing."""
    # It runs on the consumer's thread, so it asks no server.
    step = getattr(panel.consumer.controller, "onceproof", None)
    if step is None:
        return {"error": "This worker's app has no Onceproof."}
    from .patches.consumer import consumed_queues
    from .pipelines.steps import StepTask
    from .services import services_of
    from .task import OnceTask
    from .worker.pool_watch import active_requests

    runtime = services_of(panel.app).runtime
    guarded = [request for request in active_requests() if hasattr(request, "token")]
    heartbeats = runtime.guard.heartbeats.peek()
    return {
        "schema": runtime.settings.schema_name,
        "installation": runtime.database.known_installation,
        "lease_ttl": runtime.settings.lease_ttl,
        "leases": [lease for request in guarded for lease in _leases_of(request)],
        "loops": {**step.report(), **(heartbeats.report() if heartbeats else {})},
        "tasks": sorted(
            name
            for name, task in panel.app.tasks.items()
            if isinstance(task, OnceTask) and not isinstance(task, StepTask)
        ),
        "pipelines": sorted(runtime.pipelines.registry.all()),
        "queues": sorted(consumed_queues(panel.consumer)),
    }


def _leases_of(request: Any) -> list[dict[str, Any]]:
    from .messages.envelope import KEY_HEADER, is_from_outbox
    from .task import definition_of

    task, headers = request.type, request.request_dict
    try:
        if is_from_outbox(headers):
            key = headers[KEY_HEADER]
        else:
            given = (request.args, request.kwargs, headers.get(KEY_HEADER), request.id)
            key = definition_of(request.task).key_of(*given)
    except Exception:  # the guard refuses such a call before it takes a lease
        return []
    seconds = round(time.time() - (request.time_start or time.time()), 1)
    held = {"task": task, "pid": request.worker_pid, "seconds": seconds}
    return [{"key": key, "task_id": request.id, **held}]
