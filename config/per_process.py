"""State that must not cross a fork: connections, locks and threads."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Makes one value in each process, on first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A parent's value stays referenced: finalising it here could close the parent's sockets.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        try:
            return self._values[pid]
        except KeyError:
            # No lock, as a child could inherit it held. A thread that loses the race drops its own.
            return self._values.setdefault(pid, self._make())

    def peek(self) -> T | None:
        return self._values.get(os.getpid())

    def forget(self) -> T | None:
        return self._values.pop(os.getpid(), None)
