"""A pack: one Celery message that carries several operations of one task.

Its arguments are the task's name and a list of members. Each of those is a list: the key, the task
id, the envelope, the body's type and the body.
"""

from collections.abc import Mapping
from typing import Any

from ...models.outbox import Message
from ...models.payload import Payload
from ..names import PACK_TASKS

QUEUE_HEADER = "onceproof_queue"


def is_pack(headers: Mapping[str, Any]) -> bool:
    return headers.get("task") in PACK_TASKS


def members_of(payload: Any) -> tuple[str, dict[str, Message]]:
    """The task, and each member by its key."""
    (task, members), *_ = payload
    return task, {
        str(key): Message(task, str(task_id), None, envelope, Payload(body_type, body))
        for key, task_id, envelope, body_type, body in members
    }
