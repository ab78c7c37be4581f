"""Works out, from its options and its source, how Celery could run a plain task twice."""

import ast
import inspect
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from celery import Task
from celery.local import Proxy

from ..patches.tasks import run_without_autoretry
from ..task import OnceTask

REASON_OPTION = "unguarded"

# Celery's own tasks, and ours.
_BUILT_IN = (
    "celery.app.",
    "onceproof.tasks.app",
    "onceproof.tasks.canvases.",
    "onceproof.tasks.pipelines.",
)
_CALLS_FOLLOWED = 3


@dataclass(frozen=True)
class Exposure:
    task: str
    causes: list[str]
    reason: str | None  # why its author holds a repeat to be harmless
    file: str | None
    line: int | None


def exposures(tasks: Mapping[str, Any]) -> tuple[list[Exposure], int, int]:
    """Also how many of the app's own tasks are guarded, and how many it has."""
    own = {
        name: task
        for name, task in sorted(tasks.items())
        if not str(_body(task).__module__).startswith(_BUILT_IN)
    }
    plain = {name: task for name, task in own.items() if not isinstance(task, OnceTask)}
    found = [
        Exposure(name, causes, _reason(task), *_place(_body(task)))
        for name, task in plain.items()
        if (causes := list(_causes(task)))
    ]
    return found, len(own) - len(plain), len(own)


def _causes(task: Any) -> Iterator[str]:
    if getattr(task, "autoretry_for", None):
        yield "it has autoretry_for"
    # Methods of its own class, such as on_failure, have the task as their first parameter.
    methods = [
        method
        for kind in type(task).__mro__
        if not kind.__module__.startswith(("celery.", "builtins")) or kind is type(task)
        for name, method in vars(kind).items()
        if type(method) is FunctionType
        and name not in ("retry", "__header__", "__wrapped__", "run")
    ]
    is_bound = not isinstance(inspect.getattr_static(type(task), "run"), staticmethod)
    found = set(_resends(_body(task), {0} if is_bound else set(), _CALLS_FOLLOWED))
    for method in methods:
        found.update(_resends(inspect.unwrap(method), {0}, _CALLS_FOLLOWED))
    yield from sorted(found)
    if task.acks_late:
        yield "it has acks_late, so it is redelivered after a crash"


def _resends(function: Callable[..., Any], task_at: set[int | str], depth: int) -> Iterator[str]:
    """`task_at` has the positions and names of the parameters that are given a task."""
    code = getattr(function, "__code__", None)
    if code is None or str(function.__module__).startswith("celery."):
        return
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        if "retry" in code.co_names:
            yield "it may call retry(), and its source cannot be read"
        return
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    tasks = {name for at, name in enumerate(parameters) if {at, name} & task_at}

    def is_task(node: ast.expr) -> bool:
        is_parameter = isinstance(node, ast.Name) and node.id in tasks
        return is_parameter or _is_task(node, function)

    raised = {id(node.exc) for node in ast.walk(tree) if isinstance(node, ast.Raise)}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        called = call.func
        name = getattr(called, "attr", None) or getattr(called, "id", None)
        if isinstance(called, ast.Attribute) and name == "retry":
            if id(call) in raised or is_task(called.value):
                yield "it calls retry()"
        elif name == "Reject" and _requeues(call):
            yield "it raises Reject with requeue"
        elif depth and type(helper := _value(called, function)) is FunctionType:
            given: set[int | str] = {at for at, each in enumerate(call.args) if is_task(each)}
            given |= {each.arg for each in call.keywords if each.arg and is_task(each.value)}
            if given or helper.__module__ == function.__module__:
                yield from _resends(inspect.unwrap(helper), given, depth - 1)


def _requeues(call: ast.Call) -> bool:
    given = [*call.args[1:2], *(each.value for each in call.keywords if each.arg == "requeue")]
    return any(not isinstance(each, ast.Constant) or each.value for each in given)


def _is_task(node: ast.expr, function: Callable[..., Any]) -> bool:
    if "current_task" in (getattr(node, "id", None), getattr(node, "attr", None)):
        return True
    # A task that is not yet made is a proxy of Celery's. Any other lazy object is left asleep.
    kind = type(_value(node, function))
    return issubclass(kind, Task) or issubclass(kind, Proxy)


def _value(node: ast.expr, function: Callable[..., Any]) -> object:
    """What a global name, or a module's attribute, stands for."""
    if isinstance(node, ast.Name):
        return function.__globals__.get(node.id)
    if isinstance(node, ast.Attribute):
        owner = _value(node.value, function)
        return vars(owner).get(node.attr) if issubclass(type(owner), ModuleType) else None
    return None


def _body(task: Any) -> Any:
    run = run_without_autoretry(task)
    return inspect.unwrap(getattr(run, "__func__", run))


def _reason(task: Any) -> str | None:
    reason = getattr(task, REASON_OPTION, None)
    return reason.strip() or None if isinstance(reason, str) else None


def _place(function: Any) -> tuple[str | None, int | None]:
    code = getattr(function, "__code__", None)
    if code is None:
        return None, None
    path = Path(code.co_filename)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return os.fspath(shown), code.co_firstlineno
