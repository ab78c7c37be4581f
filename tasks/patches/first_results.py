"""Stores a success in Redis in one round trip. Celery first reads whether it has one already."""

from collections.abc import Callable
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


def store_in_one_trip(backend: Any, is_likely_first: Callable[[Any], bool]) -> None:
    """For the requests that `is_likely_first` accepts. Anything unusual is left to Celery."""
    if type(backend) is RedisBackend and "_store_result" not in vars(backend):
        backend._store_result = partial(_store, backend, backend._store_result, is_likely_first)


def _store(
    backend: Any,
    theirs: Callable[..., Any],
    is_likely_first: Callable[[Any], bool],
    task_id: str,
    result: Any,
    state: str,
    *more: Any,
    **how: Any,
) -> Any:
    if state == states.SUCCESS and is_likely_first(request := how.get("request")):
        meta = {**backend._get_result_meta(result, state, None, request), "task_id": task_id}
        key, value = backend.get_key_for_task(task_id), backend.encode(meta)
        try:
            if backend.client.eval(_SET_IF_ABSENT, 1, key, value, int(backend.expires or 0)):
                return result
        except redis.ResponseError:  # such as a login that may run no scripts
            backend._store_result = theirs
        except (redis.RedisError, OSError):
            pass  # Celery has its own way to try again
    return theirs(task_id, result, state, *more, **how)
