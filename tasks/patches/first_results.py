"""Stores a success in Redis in one round trip. Celery first reads whether it has one already."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import redis
from celery import states
from celery.backends.redis import RedisBackend

_SET_IF_ABSENT = """
if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
if ARGV[2] ~= '0' then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
redis.call('PUBLISH', KEYS[1], ARGV[1])
return 1
"""

Action = Callable[[], object]
_when: ContextVar[Callable[[Action], object] | None] = ContextVar("onceproof_when", default=None)


def as_first_result(backend: Any, store: Action, when: Callable[[Action], object]) -> None:
    """For an id that should have no result yet. Anything unusual is left to Celery.

    `when` is given what makes the result visible. For Redis, all else is done by then.
    """
    if type(backend) is RedisBackend and "_store_result" not in vars(backend):
        backend._store_result = partial(_store, backend, backend._store_result)
    if getattr(vars(backend).get("_store_result"), "func", None) is not _store:
        when(store)
        return
    reset = _when.set(when)
    try:
        store()
    finally:
        _when.reset(reset)


def _store(
    backend: Any,
    theirs: Callable[..., Any],
    task_id: str,
    result: Any,
    state: str,
    *more: Any,
    **how: Any,
) -> Any:
    if state != states.SUCCESS or (when := _when.get()) is None:
        return theirs(task_id, result, state, *more, **how)
    meta = backend._get_result_meta(result, state, None, how.get("request"))
    key, value = backend.get_key_for_task(task_id), backend.encode({**meta, "task_id": task_id})

    def send() -> None:
        try:
            if backend.client.eval(_SET_IF_ABSENT, 1, key, value, int(backend.expires or 0)):
                return
        except redis.ResponseError:  # such as a login that may run no scripts
            backend._store_result = theirs
        except (redis.RedisError, OSError):
            pass  # Celery has its own way to try again
        theirs(task_id, result, state, *more, **how)

    when(send)
    return result
