"""Keeps a few seconds of each line's work in the broker. Its backlog stays in Postgres."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...models import outbox
from ...models.postgres.database import Database

# Counted in messages, of which a large one counts as several.
FIRST_SIZE = 500
_SMALLEST, _LARGEST = 200, 5_000
_MOST_REMEMBERED = 1_000


@dataclass
class _Window:
    queue: str
    filled_at: float
    size: int = FIRST_SIZE
    room: int = FIRST_SIZE  # what this relay may send before it looks again
    look_at: float = 0.0


class Windows:
    def __init__(
        self, database: Database, most_in: Callable[[str], int], largest_pack: Callable[[], int]
    ) -> None:
        """`most_in` says how many of our rows a queue can be holding."""
        self._database = database
        self._most_in = most_in
        self._largest_pack = largest_pack
        self._windows: dict[str, _Window] = {}

    @property
    def full(self) -> list[str]:
        return [line for line, window in self._windows.items() if window.room <= 0]

    def rooms(self) -> dict[str, int]:
        """For each line that has been used. Any other has `FIRST_SIZE`."""
        for line in self.full:
            if self._windows[line].look_at <= time.monotonic():
                self._look(line, self._windows[line])
        return {line: max(window.room, 0) for line, window in self._windows.items()}

    def seconds_until_look(self) -> float | None:
        times = [self._windows[line].look_at for line in self.full]
        return min(times) - time.monotonic() if times else None

    def spend(self, line: str, queue: str, weight: int) -> None:
        if line not in self._windows:
            if len(self._windows) >= _MOST_REMEMBERED:
                self._windows = {each: self._windows[each] for each in self.full}
            self._windows[line] = _Window(queue, time.monotonic())
        self._windows[line].room -= weight

    def make_room(self, counts: Mapping[str, int]) -> None:
        """For messages that were lost: they have had their wait."""
        for line, count in counts.items():
            if window := self._windows.get(line):
                window.room = max(window.room, 0) + count

    def _look(self, line: str, window: _Window) -> None:
        # Each is too large at times: the depth counts other senders' messages, and the rows count
        # some that have arrived and are yet to be reported.
        inside = most = self._most_in(window.queue)
        if most:
            rows, weight = outbox.sent_in_line(self._database, line)
            inside = weight * min(most, rows) // max(rows, 1)
        now = time.monotonic()
        lasted = now - window.filled_at
        if inside > window.size // 2:
            window.look_at = now + min(max(lasted / 4, 0.01), 1.0)
            return
        if lasted < (1.0 if inside else 5.0):
            window.size = min(2 * window.size, _LARGEST)
        elif lasted > 10.0:
            window.size = max(window.size // 2, _SMALLEST)
        window.size = max(window.size, 4 * self._largest_pack())
        window.room, window.filled_at = max(window.size - inside, 1), now
