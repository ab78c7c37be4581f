"""Hooks into Celery's result backends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend


def filter_starts(backend: Any, is_early: Callable[[Any], bool]) -> None:
    """Celery stores STARTED before any code of the task's runs. `is_early` gets the request."""
    if "store_result" in vars(backend):
        return
    store = backend.store_result

    def store_unless_early(
        task_id: str, result: Any, state: str, *more: Any, **options: Any
    ) -> Any:
        if state == states.STARTED and is_early(options.get("request")):
            return result
        return store(task_id, result, state, *more, **options)

    backend.store_result = store_unless_early


def fail_locally(result: Any, error: Exception) -> None:
    """This object raises the error, whatever the backend has under its id."""
    meta = {"task_id": result.id, "status": states.FAILURE, "result": error, "traceback": None}
    result._set_cache(meta)


@contextmanager
def without_subscribing(backend: Any) -> Iterator[None]:
    """Celery would hold, and subscribe to, every member's result. The relay never reads one."""
    # A backend belongs to one thread, unless it is called thread-safe.
    if not isinstance(backend, RedisBackend) or backend.thread_safe:
        yield
        return
    backend.add_pending_result = lambda result, *_, **__: result
    backend.on_task_call = lambda *_: None
    try:
        yield
    finally:
        del backend.add_pending_result, backend.on_task_call
