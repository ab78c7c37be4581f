"""Noticing a missing `await`, where Python only warns and the work is silently left out."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any


class MustBeAwaited(Coroutine[Any, Any, Any]):
    """Calls `on_dropped` if it is thrown away before anything has run or cancelled it."""

    def __init__(self, work: Coroutine[Any, Any, Any], on_dropped: Callable[[], None]) -> None:
        self._work = work
        self._on_dropped: Callable[[], None] | None = on_dropped

    def __await__(self) -> Generator[Any, None, Any]:
        return self._used().__await__()

    def send(self, value: Any, /) -> Any:
        return self._used().send(value)

    def throw(self, *error: Any) -> Any:
        return self._used().throw(*error)

    def close(self) -> None:
        self._used().close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)  # asyncio reads a coroutine's frame and name

    def __del__(self) -> None:
        if on_dropped := self._on_dropped:
            self.close()
            on_dropped()

    def _used(self) -> Coroutine[Any, Any, Any]:
        self._on_dropped = None
        return self._work


class Over:
    """What `op.sleep()` returns in a coroutine, where it is natural to await it."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()
