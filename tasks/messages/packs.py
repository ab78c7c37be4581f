"""A pack: one Celery message that carries several operations of one task."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..names import PACK_TASK


class Member(NamedTuple):
    """It travels as a list, in this order."""

    key: str
    task_id: str
    envelope: str
    body_type: str
    body: str


def is_pack(headers: Mapping[str, Any]) -> bool:
    return bool(headers.get("task") == PACK_TASK)
