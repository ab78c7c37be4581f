"""Passes this process's standard output and error through a filter, while any step runs.

The filter is a process, not a thread. So it needs no GIL, it writes its last lines if we are
killed, and it lasts as long as any subprocess that still has its pipes.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FILTER = str(Path(__file__).with_name("output_filter.py"))
_LAST_LINES_WITHIN = 1.0  # seconds; a subprocess that is left running holds the filter open


class _Detour:
    """Shared by the steps that run at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._originals: dict[int, int] = {}
        self._filters: list[subprocess.Popen[bytes]] = []  # the current one comes last

    def join(self) -> None:
        with self._lock:
            if not self._users:
                self._begin()
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            _flush()
            for descriptor, original in self._originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            ending = self._filters[-1]
        with suppress(subprocess.TimeoutExpired):
            ending.wait(_LAST_LINES_WITHIN)

    def _begin(self) -> None:
        _flush()
        self._filters = [each for each in self._filters if each.poll() is None]
        # One pipe for two that lead to one place, or their lines would change their order.
        groups = [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]]
        pipes = [(*os.pipe(), group) for group in groups]
        try:
            routes = [f"{reading}:{group[0]}" for reading, _, group in pipes]
            started = subprocess.Popen(
                [sys.executable, "-IS", _FILTER, *routes],
                stdin=subprocess.DEVNULL,
                pass_fds=[reading for reading, _, _ in pipes],
                start_new_session=True,  # Ctrl-C must leave it to write the worker's last words
            )
            self._filters.append(started)
            self._originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
            for _, writing, group in pipes:
                for descriptor in group:
                    os.dup2(writing, descriptor)
        finally:
            for reading, writing, _ in pipes:
                os.close(reading)
                os.close(writing)


_detour = _Detour()


@contextmanager
def redacted_descriptors() -> Iterator[None]:
    _detour.join()
    try:
        yield
    finally:
        _detour.leave()


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            with suppress(OSError, ValueError):  # it has been closed
                stream.flush()
