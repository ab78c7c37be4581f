"""Errors and failed requests as plain data, so that what acts on them can be an operation."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import ChordError

from ...jobs.base.text import shortened
from ..patches.missing_results import stored_state

ERRBACK_HEADER = "onceproof_errback"

_OF_A_REQUEST = (
    *("id", "task", "root_id", "parent_id", "group", "group_index", "retries", "hostname"),
    *("correlation_id", "reply_to", "origin", "shadow"),
)
_LONGEST_TRACEBACK = 2**15
_LOOKS_FOR_THE_CAUSE = 20


def error_as_data(app: Any, error: BaseException) -> Any:
    data = DisabledBackend(app, serializer="json").prepare_exception(error)
    if len(text := repr(data["exc_message"])) > _LONGEST_TRACEBACK:
        data["exc_message"] = [shortened(text)]
    return data


def error_from(app: Any, data: Any) -> Any:
    return DisabledBackend(app, serializer="json").exception_to_python(data)


def as_data(app: Any, failure: Sequence[Any], key: str | None) -> list[Any]:
    """An errback's three arguments. The call's own stay with its operation, whose key this is."""
    request, error, traceback = failure
    route = request.delivery_info or {}
    plain = {
        **{name: getattr(request, name, None) for name in _OF_A_REQUEST},
        "delivery_info": {name: route.get(name) for name in ("exchange", "routing_key")},
        "headers": {
            name: value
            for name, value in (request.headers or {}).items()
            if isinstance(value, str | int | float | None)
        },
        "operation_key": key,
    }
    return [plain, error_as_data(app, error), traceback and str(traceback)[-_LONGEST_TRACEBACK:]]


def from_data(app: Any, data: Sequence[Any], arguments_of: Any) -> list[Any]:
    plain, error, traceback = data
    key = plain["operation_key"]
    args, kwargs = (arguments_of(key) if key else None) or ([], {})
    request = Context(plain, args=args, kwargs=kwargs, called_directly=False)
    return [request, error_from(app, error), traceback]


def is_as_data(args: Sequence[Any]) -> bool:
    return len(args) >= 3 and isinstance(args[0], Mapping) and "operation_key" in args[0]


def is_a_failure(args: Sequence[Any]) -> bool:
    """Whether these are the arguments with which Celery calls an errback in place."""
    return len(args) >= 3 and isinstance(args[0], Context) and isinstance(args[1], BaseException)


def stored_error(backend: Any, task_id: str) -> Any:
    """Postgres has only its text. The member's worker is about to store the error itself."""
    for _ in range(_LOOKS_FOR_THE_CAUSE):
        if (state := stored_state(backend, task_id)) is None:
            break
        if state in states.READY_STATES:
            stored = backend.get_task_meta(task_id, cache=False)["result"]
            return stored if isinstance(stored, Exception) else None
        time.sleep(0.05)
    return None


def chord_error(culprit: str | None, cause: BaseException) -> ChordError:
    error = ChordError(f"Dependency {culprit} raised {cause!r}")
    error.__cause__ = cause
    return error
