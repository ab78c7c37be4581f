"""A task's hooks belong to its attempts. Celery would call them for every message that arrives."""

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from celery import Task

BEFORE = "before_start"
NAMES = frozenset({BEFORE, "on_success", "on_failure", "after_return"})

_Hook = Callable[..., Any]
_silenced: WeakSet[Any] = WeakSet()


def silence(request: Any) -> None:
    """It is answered from the record, with no attempt of its own."""
    _silenced.add(request)


def gated(task: Any, name: str, given: _Hook | None = None) -> _Hook:
    """What Celery finds on the task in the hook's place. Without `given`, the class has it."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        return (given or _of_class(task, name))(*args, **kwargs)

    def gate(*args: Any, **kwargs: Any) -> Any:
        request = task.request
        # Celery calls `before_start` ahead of the guard, which calls it again if it claims.
        is_held_back = not request.called_directly if name == BEFORE else request in _silenced
        return None if is_held_back else hook(*args, **kwargs)

    vars(gate).update(ungated=hook, given=given)
    return gate


def _of_class(task: Any, name: str) -> Any:
    found = inspect.getattr_static(type(task), name)
    return found.__get__(task, type(task)) if hasattr(found, "__get__") else found


def has_own(task: Any, name: str) -> bool:
    given = vars(getattr(task, name)).get("given")
    return given is not None or getattr(type(task), name) is not getattr(Task, name)


def is_gated(hook: object) -> bool:
    return "ungated" in getattr(hook, "__dict__", ())


def ungated(hook: Any) -> Any:
    return vars(hook)["ungated"] if is_gated(hook) else hook
