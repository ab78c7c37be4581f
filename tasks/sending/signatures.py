"""Reading Celery's signatures, and refusing those that cannot be stored."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from celery import Signature
from celery.app.task import Task
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_make_aware

from ...jobs.errors import InvalidCall
from ..messages.options import is_name, shown


def new_id() -> str:
    """A version 4 UUID. Going through `uuid.UUID` would cost a tenth of an `enqueue_many`."""
    digits = os.urandom(16).hex()
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


def single(signature: object) -> Signature:
    if not isinstance(signature, Signature) or not isinstance(signature.get("task"), str):
        given = (
            "the task itself" if isinstance(signature, Task) else f"a {type(signature).__name__}"
        )
        raise InvalidCall(
            f"Pass a signature, such as charge.s(7) or app.signature(name, args); not {given}."
        )
    if signature.get("subtask_type"):
        raise InvalidCall(
            f"An operation is one task, not a {signature['subtask_type']}. "
            "Attach what follows with link=, or send the canvas with once.publish()."
        )
    if not is_name(signature["task"]) or not signature["task"]:
        raise InvalidCall(f"{shown(signature['task'])} is not the name of a task.")
    return signature


def followers(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "callbacks": maybe_list(options.get("link")),
        "errbacks": maybe_list(options.get("link_error")),
        "chain": options.get("chain"),
        "chord": options.get("chord"),
    }


def timing(options: Mapping[str, Any], app: Any) -> tuple[float, str | None]:
    """A delayed message waits in Postgres, not in a worker's memory. The options are checked."""
    countdown, eta = options.get("countdown"), options.get("eta")
    if countdown:
        return max(0.0, float(countdown)), None
    if eta is None:
        return 0.0, None
    moment = datetime.fromisoformat(eta) if isinstance(eta, str) else eta
    return 0.0, maybe_make_aware(moment, app.timezone).astimezone(UTC).isoformat()
