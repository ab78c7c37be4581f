"""Celery has no hook between a task's end and its result backend, nor for a chord's keeping."""

from collections.abc import Callable
from functools import partial
from typing import Any


def around(backend: Any, method: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the backend, the method as it was, and its arguments. It is put on only once."""
    theirs = getattr(backend, method)
    hooks = getattr(theirs, "__dict__", {}).get("hooks", ())
    if hook not in hooks:
        hooked = partial(hook, backend, theirs)
        vars(hooked)["hooks"] = (*hooks, hook)
        setattr(backend, method, hooked)
