"""Celery has no hook between a task's end and its result backend, nor for a chord's keeping."""

from collections.abc import Callable
from functools import partial
from typing import Any

import redis
from celery.backends.redis import RedisBackend

_TIMEOUTS = {"socket_timeout": 1.0, "socket_connect_timeout": 1.0, "retry_on_timeout": False}


def around(backend: Any, method: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the backend, the method as it was, and its arguments. It is put on only once."""
    theirs = getattr(backend, method)
    hooks = getattr(theirs, "__dict__", {}).get("hooks", ())
    if hook not in hooks:
        hooked = partial(hook, backend, theirs)
        vars(hooked)["hooks"] = (*hooks, hook)
        setattr(backend, method, hooked)


def check_reachable(backend: Any) -> None:
    """Raises at once where Celery's own client would go on trying for many seconds."""
    if isinstance(backend, RedisBackend):
        if "onceproof_probe" not in vars(backend):
            pool = backend._get_pool(**{**backend.connparams, **_TIMEOUTS})
            backend.onceproof_probe = redis.Redis(connection_pool=pool)
        backend.onceproof_probe.ping()
