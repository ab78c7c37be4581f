"""Gives every way of reading a result a second source, for what its backend does not have."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from celery import states
from celery.backends.base import DisabledBackend

Meta = dict[str, Any]
_BETWEEN_LOOKS = 1.0
_ORIGINAL = "onceproof_get_task_meta"


class Source(Protocol):
    def find(self, task_ids: Iterable[str]) -> dict[str, Meta]: ...

    def note_forgotten(self, task_id: str) -> None: ...


def back_up_results(app: Any, source: Callable[[], Source]) -> None:
    """Celery makes a backend for each thread, when that first needs one."""
    make = app._get_backend
    app._get_backend = lambda: backed_up(make(), source)
    if (made := app._backend) is not None:
        backed_up(made, source)


def backed_up(backend: Any, source: Callable[[], Source]) -> Any:
    if _ORIGINAL not in vars(backend):
        _Backup(backend, source).install()
    return backend


def stored_state(backend: Any, task_id: str) -> str | None:
    """What the backend itself has. None if it keeps nothing that a worker could read."""
    if not backend.persistent or isinstance(backend, DisabledBackend):
        return None
    return str(vars(backend).get(_ORIGINAL, backend.get_task_meta)(task_id, cache=False)["status"])


class _Backup:
    def __init__(self, backend: Any, source: Callable[[], Source]) -> None:
        self._backend = backend
        self._source = source
        self._read = backend.get_task_meta
        self._forget = backend.forget
        # Stores of keys and values read many at once, and some backends are told of results.
        self._sort_out = getattr(backend, "_mget_to_results", None)
        self._wait = getattr(backend, "_wait_for_pending", None)

    def install(self) -> None:
        backend = self._backend
        setattr(backend, _ORIGINAL, self._read)
        backend.get_task_meta, backend.forget = self.get_task_meta, self.forget
        if self._sort_out:
            backend._mget_to_results = self.mget_to_results
        if self._wait:
            backend._wait_for_pending = self.wait_for_pending

    def get_task_meta(self, task_id: str, *more: Any, **options: Any) -> Any:
        meta = self._read(task_id, *more, **options)
        if meta and meta.get("status") in states.READY_STATES:
            return meta
        return self._find([task_id]).get(task_id, meta)

    def forget(self, task_id: str) -> Any:
        self._source().note_forgotten(task_id)
        return self._forget(task_id)

    def mget_to_results(self, values: Any, task_ids: Any, *more: Any, **options: Any) -> Any:
        assert self._sort_out is not None
        ready = self._sort_out(values, task_ids, *more, **options)
        return {**ready, **self._find([each for each in task_ids if each not in ready])}

    def wait_for_pending(
        self, result: Any, timeout: Any = None, on_interval: Any = None, **options: Any
    ) -> Any:
        next_look = time.monotonic() + _BETWEEN_LOOKS / 2

        def look() -> None:
            nonlocal next_look
            if on_interval:
                on_interval()
            if time.monotonic() >= next_look:  # Celery calls this after each message, too
                for meta in self._find(_awaited(result)).values():
                    self._backend.result_consumer.on_state_change(meta, None)
                next_look = time.monotonic() + _BETWEEN_LOOKS / 2

        assert self._wait is not None
        yield from self._wait(result, timeout=timeout, on_interval=look, **options)
        # An older Celery keeps it for the next `get()`, although a retry can overturn a failure.
        if (getattr(result, "_cache", None) or {}).get("status") == states.FAILURE:
            while self._backend._pending_messages.take(result.id, None):
                pass

    def _find(self, task_ids: Iterable[str]) -> dict[str, Meta]:
        found = self._source().find(task_ids)
        for task_id, meta in found.items():
            # The worker's own answer says more of an error, and may have come since we read.
            if meta["status"] == states.FAILURE and self._backend.persistent:
                stored = self._read(task_id)
                if stored["status"] in states.READY_STATES:
                    found[task_id] = {"task_id": task_id, **stored}
        return found


def _awaited(result: Any) -> Iterator[str]:
    if (members := getattr(result, "results", None)) is not None:
        for member in members:
            yield from _awaited(member)
    elif not result._cache:
        yield result.id
