"""Stores a step's output as it comes: its start, and a window that follows its end."""

from collections import deque
from contextlib import suppress

from ....models.pipelines import run_output
from ....models.postgres.statement import Executor
from ...base.text import storable
from ...errors import Unavailable


class LiveOutput:
    def __init__(self, executor: Executor, run_id: str, step: str, limit: int) -> None:
        self._executor, self._run_id, self._step = executor, run_id, step
        self._half = limit // 2
        self._start_size = self._window_size = 0
        self._window: deque[tuple[int, int]] = deque()

    def write(self, text: str) -> None:
        # The evidence has the output too, so an outage must not hold the command up.
        with suppress(Unavailable):
            data = storable(text).encode()[-self._half :]
            cursor = run_output.append(
                self._executor, self._run_id, self._step, data.decode(errors="ignore")
            )
            if not self._window and self._start_size + len(data) <= self._half:
                self._start_size += len(data)
            else:
                self._slide(cursor, len(data))

    def _slide(self, cursor: int, size: int) -> None:
        self._window.append((cursor, size))
        self._window_size += size
        stale = []
        while self._window_size > self._half:
            oldest, its_size = self._window.popleft()
            self._window_size -= its_size
            stale.append(oldest)
        if stale:
            run_output.drop(self._executor, stale)
