"""Keeps a few seconds of each line's work in the broker. Its backlog stays in Postgres."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...models import outbox
from ...models.outbox_relay import Rooms
from ...models.postgres.database import Database

# Counted in messages, of which a large one counts as several.
FIRST_SIZE = 100
_SMALLEST, _LARGEST = 32, 5_000
_MOST_FOR_OTHERS = 5_000
_SECONDS_OF_WORK = 4.0
_MOST_REMEMBERED = 1_000


@dataclass
class _Window:
    queue: str
    filled_at: float
    size: int
    room: int  # what this relay may send before it looks again
    filled_to: int
    look_at: float = 0.0


class Windows:
    def __init__(
        self, database: Database, depth: Callable[[str], int], largest_pack: Callable[[], int]
    ) -> None:
        self._database = database
        self._depth = depth
        self._largest_pack = largest_pack
        self._windows: dict[str, _Window] = {}

    @property
    def full(self) -> list[str]:
        return [line for line, window in self._windows.items() if window.room <= 0]

    def resting_queues(self) -> set[str]:
        """Those with a full window, at which it is too soon to look again."""
        now = time.monotonic()
        return {
            each.queue for each in self._windows.values() if each.room <= 0 < each.look_at - now
        }

    def rooms(self) -> Rooms:
        for line in self.full:
            if self._windows[line].look_at <= time.monotonic():
                self._look(line, self._windows[line])
        by_line = {line: max(window.room, 0) for line, window in self._windows.items()}
        return Rooms(by_line, self._with_room_for_packs(FIRST_SIZE))

    def seconds_until_look(self) -> float | None:
        times = [self._windows[line].look_at for line in self.full]
        return min(times) - time.monotonic() if times else None

    def spend(self, line: str, queue: str, weight: int) -> None:
        self._window(line, queue).room -= weight

    def allow_for_other_relays(self) -> None:
        for line, queue, weight in outbox.sent_weights(self._database):
            window = self._window(line, queue)
            window.room = min(window.room, window.size - weight)

    def make_room(self, counts: Mapping[str, int]) -> None:
        """For messages that were lost: they have had their wait."""
        for line, count in counts.items():
            if window := self._windows.get(line):
                window.room = max(window.room, 0) + count

    def _window(self, line: str, queue: str) -> _Window:
        if line not in self._windows:
            if len(self._windows) >= _MOST_REMEMBERED:
                self._windows = {each: self._windows[each] for each in self.full}
            size = self._with_room_for_packs(FIRST_SIZE)
            self._windows[line] = _Window(queue, time.monotonic(), size, size, size)
        return self._windows[line]

    def _with_room_for_packs(self, size: int) -> int:
        return max(size, 4 * self._largest_pack())

    def _look(self, line: str, window: _Window) -> None:
        inside, of_others = self._count(line, window.queue)
        now = time.monotonic()
        lasted = now - window.filled_at
        # Without room for as many as others have there, their backlog would starve ours.
        extra = min(of_others, _MOST_FOR_OTHERS)
        if inside > window.size // 2 + extra:
            window.look_at = now + min(max(lasted / 2, 0.01), 1.0)
            return
        # One that has run dry hides how fast the workers could have gone.
        if lasted < (1.0 if inside else 5.0):
            size = 2 * window.size
        else:
            size = int((window.filled_to - inside) / lasted * _SECONDS_OF_WORK)
        window.size = self._with_room_for_packs(min(max(size, _SMALLEST), _LARGEST))
        window.room = max(window.size + extra - inside, 1)
        window.filled_at, window.filled_to = now, inside + window.room

    def _count(self, line: str, queue: str) -> tuple[int, int]:
        """The weight of the line's messages in the broker, and how many are not the outbox's.

        The depth counts other senders' messages, and the rows count some that have arrived and
        are yet to be reported. So the smaller one holds.
        """
        if not (depth := self._depth(queue)):
            return 0, 0
        in_queue, rows, weight = outbox.in_broker(self._database, queue, line)
        most = depth * self._largest_pack()
        return weight * min(most, rows) // max(rows, 1), max(depth - in_queue, 0)
