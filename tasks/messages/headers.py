"""The headers with which a stored message reaches a worker, alone or out of a pack."""

import json
from typing import Any

from ...jobs.base.masking import masked_repr
from ...models.outbox import Message
from . import envelope, secret_parameters


def usual_headers(task: str, task_id: str, origin: str) -> dict[str, Any]:
    return {
        **envelope.DEFAULT_HEADERS,
        "task": task,
        "id": task_id,
        "root_id": task_id,
        "origin": origin,
    }


def headers_of(app: Any, key: str | None, message: Message, origin: str) -> dict[str, Any]:
    headers = usual_headers(message.task, message.task_id, origin)
    headers.update(envelope.opened(message.envelope).get("headers", ()))
    if "argsrepr" not in headers or "kwargsrepr" not in headers:
        headers = {**_shown(app, message), **headers}
    if key is not None:
        headers[envelope.KEY_HEADER] = key
        headers[envelope.RECORDED_HEADER] = message.task_id
    return headers


def _shown(app: Any, message: Message) -> dict[str, str]:
    """What logs and Flower show of the arguments."""
    if message.body.content_type != "application/json":
        return {"argsrepr": "(...)", "kwargsrepr": "{...}"}
    args, kwargs, _ = json.loads(message.body.text)
    # Without the task's code none is known, and the worker masks them.
    positions = secret_parameters.positions(app.tasks.get(message.task))
    return {
        "argsrepr": masked_repr(_cut(repr(tuple(args)), app.amqp.argsrepr_maxsize), positions),
        "kwargsrepr": masked_repr(_cut(repr(kwargs), app.amqp.kwargsrepr_maxsize)),
    }


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."
