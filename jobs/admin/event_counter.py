"""Counts events as they happen. It reads each one once, so the size of the log does not matter."""

from collections import Counter
from collections.abc import Collection

from ...models import events
from ...models.admin import event_counts
from ...models.postgres.statement import Executor

OTHER_TASK = "other"
_READ_AT_ONCE = 50_000
_MOST_READS = 10


class EventCounter:
    """Starts from zero at the first `catch_up`."""

    def __init__(self, tasks: Collection[str]) -> None:
        """A sender can make up any name, so all but `tasks` are counted as one."""
        self.tasks = frozenset({*tasks, OTHER_TASK})
        self.by_type_and_task: Counter[tuple[str, str]] = Counter()
        self.verdicts: Counter[bool] = Counter()
        self._cursor: int | None = None

    def catch_up(self, executor: Executor) -> None:
        if self._cursor is None:
            self._cursor = events.latest_cursor(executor)
        for _ in range(_MOST_READS):
            counts = event_counts.after(executor, self._cursor, _READ_AT_ONCE)
            for count in counts:
                task = count.task if count.task and count.task in self.tasks else OTHER_TASK
                self.by_type_and_task[count.type, task] += count.events
                if count.type == "run.validator":
                    self.verdicts[count.is_ok] += count.events
                self._cursor = max(self._cursor, count.last_cursor)
            if sum(count.events for count in counts) < _READ_AT_ONCE:
                return
