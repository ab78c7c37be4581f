"""The tasks that will not run because their canvas has failed. `reports.py` tells of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...jobs.base.redacted_errors import redacted_error
from ..names import FAIL_TASK
from . import failures, trees
from .plan import Plan

_AT_ONCE = 100


def add(
    app: Any,
    plan: Plan,
    canvas: Any,
    error: Any,
    culprit: str | None,
    route: dict[str, Any],
    called: Any = (),
) -> None:
    """An operation reports it, so that it is reported even if the result backend is away."""
    found = _sparing(called, _of(app, canvas))
    data = failures.error_as_data(app, redacted_error(error))
    with plan.expanding(app.backend):
        for start in range(0, len(found), _AT_ONCE):
            some = found[start : start + _AT_ONCE]
            app.tasks[FAIL_TASK].apply_async((some, data, culprit), add_to_parent=False, **route)


def _of(app: Any, canvas: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each task that will not run because this canvas will not, with the errbacks that it owes."""
    options = trees.options_of(canvas)
    errbacks = _errbacks_of(canvas)
    if trees.kind_of(canvas) == "group":
        found = [each for part in trees.parts_of(canvas) for each in _of(app, part)]
        for each in found:
            each["errbacks"] += [one for one in errbacks if one not in each["errbacks"]]
            each["is_in_group"] = True
    else:
        found = [_casualty(app, task) for task in trees.tasks_in(canvas)]
        if trees.kind_of(canvas) == "chord" and (body := canvas["kwargs"].get("body")):
            errbacks = errbacks or _errbacks_of(body)
        for last in found[-1:]:
            last["errbacks"] = errbacks
            last["chord"] = last["chord"] or options.get("chord")
    return found + [_casualty(app, task) for task in trees.tasks_in(options.get("chain"))]


def _sparing(called: Sequence[Any], found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Celery gives a chord's errback to its inner chords too. One failure calls it once."""
    for each in found:
        each["errbacks"] = [one for one in each["errbacks"] if _call_of(one) not in called]
        each["called"] = [*called, *map(_call_of, each["errbacks"])]
    return found


def _errbacks_of(part: Mapping[str, Any]) -> list[Any]:
    return list(filter(trees.is_readable, trees.listed(trees.options_of(part).get("link_error"))))


def _call_of(errback: Mapping[str, Any]) -> list[Any]:
    return [errback["task"], list(errback.get("args") or ()), errback.get("kwargs") or {}]


def _casualty(app: Any, task: Mapping[str, Any]) -> dict[str, Any]:
    options = trees.options_of(task)
    return {
        "id": options.get("task_id"),
        "task": task["task"],
        "group": options.get("group_id"),
        **{name: options.get(name) for name in ("root_id", "group_index", "chord", "reply_to")},
        "leaves_outcome": trees.leaves_outcome(app, task),
        "errbacks": [],
    }
