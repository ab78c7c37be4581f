"""Workers say how quick each task is, and by that a relay decides how many share a message."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...models.liveness import paces
from ...models.postgres.database import Database
from ..definitions.task import Definition

PACK_SECONDS = 0.1  # of work
NEVER_PACK = 86_400.0  # the pace of a task whose worker cannot run it in a pack
_SMALLEST, _LARGEST = 4, 100
_FEWEST_SAMPLES = 16
_LASTS = 600.0
_READ_EVERY = 0.2


@dataclass
class _Pace:
    seconds: float = 0.0
    samples: int = 0
    reported: float = NEVER_PACK
    reported_at: float = 0.0


class Paces:
    """A worker's own measurements. It reports one only if that would change a pack's size."""

    def __init__(self, database: Database, on_news: Callable[[], None]) -> None:
        self._database = database
        self._on_news = on_news
        self._paces: dict[str, _Pace] = {}
        self._news: dict[str, float] = {}
        self._lock = threading.Lock()

    def note(self, task: str, seconds: float, jobs: int = 1) -> None:
        """`seconds` is the mean of so many jobs."""
        with self._lock:
            pace = self._paces.get(task) or self._paces.setdefault(task, _Pace())
            pace.samples += jobs
            weight = jobs / min(pace.samples, _FEWEST_SAMPLES + jobs)
            pace.seconds += (seconds - pace.seconds) * weight
            if pace.samples < _FEWEST_SAMPLES:
                return
            size, reported, now = _size(pace.seconds), _size(pace.reported), time.monotonic()
            is_stale = size > 1 and now - pace.reported_at > _LASTS / 2
            # Another worker may have called it quick.
            is_first = pace.reported_at == 0.0
            if not (is_first or is_stale or max(size, reported) > 1.5 * min(size, reported)):
                return
            pace.reported, pace.reported_at = pace.seconds, now
            self._news[task] = pace.seconds
        self._on_news()

    def report(self) -> None:
        with self._lock:
            news = dict(self._news)
        if news:
            paces.report(self._database, news)
            with self._lock:
                self._news = dict(self._news.items() - news.items())


class PackSizes:
    """A relay's view. It asks Postgres only when there is something to pack."""

    def __init__(
        self, database: Database, ttl: float, definition_of: Callable[[str], Definition | None]
    ) -> None:
        self.largest = 1  # that it has ever given
        self._database = database
        self._ttl = ttl
        self._definition_of = definition_of
        self._paces: dict[str, float] | None = None
        self._read_at = float("-inf")

    def of(self, task: str, waiting: int | None = None) -> int:
        """A short backlog is spread over several packs, so that several processes share it."""
        definition = self._definition_of(task)
        if definition is None or definition.batch == 1:
            return 1
        most = definition.batch or (_LARGEST if waiting is None else waiting // _SMALLEST)
        if most < 2 or waiting == 1:
            return 1
        if time.monotonic() - self._read_at > _READ_EVERY:
            self._paces = paces.read(self._database, _LASTS, self._ttl)
            self._read_at = time.monotonic()
        if self._paces is None:
            return 1
        size = definition.batch or min(most, _size(self._paces.get(task, NEVER_PACK)))
        self.largest = max(self.largest, size)
        return size


def _size(seconds: float) -> int:
    size = int(PACK_SECONDS / max(seconds, PACK_SECONDS / _LARGEST))
    return size if size >= _SMALLEST else 1
