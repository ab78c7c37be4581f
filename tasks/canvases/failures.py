"""Errors and failed requests as plain data, so that what acts on them can be an operation."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery.app.task import Context
from celery.backends.base import DisabledBackend

from ...jobs.base.text import shortened
from . import trees

ERRBACK_HEADER = "onceproof_errback"

_OF_A_REQUEST = (
    *("id", "task", "root_id", "parent_id", "group", "group_index", "retries", "hostname"),
    *("correlation_id", "reply_to", "origin", "shadow"),
)
_LONGEST_TRACEBACK = 2**15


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


def casualties(canvas: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each task that will not run because this canvas will not, with the errbacks that it owes."""
    options = trees.options_of(canvas)
    errbacks = _errbacks_of(canvas)
    if trees.kind_of(canvas) == "group":
        found = [each for part in trees.parts_of(canvas) for each in casualties(part)]
        for each in found:
            each["errbacks"] += [one for one in errbacks if one not in each["errbacks"]]
            each["is_in_group"] = True
    else:
        found = [_casualty(task) for task in trees.tasks_in(canvas)]
        if trees.kind_of(canvas) == "chord" and (body := canvas["kwargs"].get("body")):
            errbacks = errbacks or _errbacks_of(body)
        for last in found[-1:]:
            last["errbacks"] = errbacks
            last["chord"] = last["chord"] or options.get("chord")
    return found + [_casualty(task) for task in trees.tasks_in(options.get("chain"))]


def sparing(called: Sequence[Any], found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Celery gives a chord's errback to its inner chords too. One failure calls it once."""
    for each in found:
        each["errbacks"] = [one for one in each["errbacks"] if _call_of(one) not in called]
        each["called"] = [*called, *map(_call_of, each["errbacks"])]
    return found


def _errbacks_of(part: Mapping[str, Any]) -> list[Any]:
    return list(filter(trees.is_readable, trees.listed(trees.options_of(part).get("link_error"))))


def _call_of(errback: Mapping[str, Any]) -> list[Any]:
    return [errback["task"], list(errback.get("args") or ()), errback.get("kwargs") or {}]


def _casualty(task: Mapping[str, Any]) -> dict[str, Any]:
    options = trees.options_of(task)
    return {
        "id": options.get("task_id"),
        "task": task["task"],
        "group": options.get("group_id"),
        **{name: options.get(name) for name in ("root_id", "group_index", "chord", "reply_to")},
        "errbacks": [],
    }
