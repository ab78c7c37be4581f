"""Walking and copying canvases, as signatures or as the plain data in which they travel."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from celery import Signature

from ..messages.envelope import REPLACES_HEADER
from ..patches.canvas import is_lazy
from ..patches.tasks import registered
from ..task import OnceTask

CANVASES = ("chain", "group", "chord")
LINKS = ("link", "link_error")
_PARTS = ("tasks", "header", "body")


def kind_of(part: Mapping[str, Any]) -> str | None:
    """None for one task. To Celery, `map` and `chunks` are that too."""
    kind = part.get("subtask_type")
    return kind if kind in CANVASES else None


def options_of(part: Mapping[str, Any]) -> Mapping[str, Any]:
    return part.get("options") or {}


def listed(parts: Any) -> Iterable[Any]:
    """Celery takes one signature, or none, wherever it takes several."""
    is_several = isinstance(parts, Iterable) and not isinstance(parts, Mapping | str)
    return parts if is_several else () if parts is None else [parts]


def is_readable(part: Any) -> bool:
    """Whether it has the shape of a signature. A sender without Onceproof checks none."""
    if not isinstance(part, Mapping) or not isinstance(part.get("task"), str):
        return False
    kwargs = part.get("kwargs") if kind_of(part) else part.get("kwargs") or {}
    if not isinstance(kwargs, Mapping) or not isinstance(options_of(part), Mapping):
        return False
    return isinstance(part.get("args") or (), list | tuple) and all(
        map(is_readable, parts_of(part))
    )


def parts_of(canvas: Mapping[str, Any]) -> list[Any]:
    names = _PARTS if kind_of(canvas) else ()
    return [part for name in names for part in listed(canvas["kwargs"].get(name))]


def walk(canvas: Any) -> Iterator[Any]:
    """Every signature in it, outermost and earliest first. Links are not part of it."""
    for part in listed(canvas):
        if isinstance(part, Mapping):
            yield part
            yield from walk(parts_of(part))


def tasks_in(canvas: Any) -> Iterator[Any]:
    return (part for part in walk(canvas) if not kind_of(part))


def first_tasks(canvas: Any) -> list[Any]:
    """Those that are given what the canvas is given."""
    match kind_of(canvas):
        case None:
            return [canvas]
        case "chain":
            return next(filter(None, map(first_tasks, parts_of(canvas))), [])
        case _:
            members = (canvas["kwargs"].get(name) for name in ("tasks", "header"))
            return [task for each in members for part in listed(each) for task in first_tasks(part)]


def last_tasks(canvas: Any) -> list[Any]:
    """Those whose results are the canvas's own."""
    match kind_of(canvas):
        case None:
            return [canvas]
        case "group":
            return [task for part in parts_of(canvas) for task in last_tasks(part)]
        case _:
            return next(filter(None, map(last_tasks, reversed(parts_of(canvas)))), [])


def peek(canvas: Any) -> Iterator[Any]:
    """Like `walk`, but takes only the first member from a generator."""
    if is_lazy(canvas):
        canvas = next(iter(canvas), None)
    for part in listed(canvas) if isinstance(canvas, Iterable) else ():
        if isinstance(part, Mapping):
            yield part
            for name in _PARTS if kind_of(part) else ():
                yield from peek(part["kwargs"].get(name))


def copied(part: Any) -> Any:
    """A copy that may be frozen and sent. Celery's `clone` shares some parts, and drops others."""
    if part is None or isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        return [copied(each) for each in part] if isinstance(part, Iterable) else part
    copy: Any = {}
    if isinstance(part, Signature):
        copy = dict.__new__(type(part))
        vars(copy).update(vars(part))
    copy.update(part, options=dict(options_of(part)))
    for name in copy["options"].keys() & LINKS:
        copy["options"][name] = copied(copy["options"][name])
    if kind_of(part):
        given = part["kwargs"].items()
        copy["kwargs"] = {name: copied(value) if name in _PARTS else value for name, value in given}
    return copy


def guarded(app: Any, part: Mapping[str, Any]) -> OnceTask | None:
    name = part.get("task")
    task = registered(app, name) if isinstance(name, str) else None
    return task if isinstance(task, OnceTask) else None


def leaves_outcome(app: Any, part: Mapping[str, Any]) -> bool:
    """Whether Postgres will know how it has ended, if it runs."""
    return bool(guarded(app, part)) or REPLACES_HEADER in (options_of(part).get("headers") or {})


def is_durable(app: Any, part: Mapping[str, Any]) -> bool:
    return bool((task := guarded(app, part)) and task.durable)
