"""Answers `get()` and `state` from Postgres, where the result backend has lost a result.

It stays light, and asks seldom: the results of plain tasks pass through it too.
"""

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celery import states

from ...jobs.base.text import describe

if TYPE_CHECKING:
    from ...jobs.operations.outcomes import Outcome

logger = logging.getLogger("onceproof")

_BETWEEN_LOOKS = 1.0
_AFTER_A_FAILURE = 10.0
_LONGEST_PAUSE = 60.0
_MOST_REMEMBERED = 10_000


class LostResults:
    def __init__(self, look_up: "Callable[[Sequence[str]], Mapping[str, Outcome]]") -> None:
        self._look_up = look_up
        self._next_look: OrderedDict[str, float] = OrderedDict()
        self._paused_until = 0.0
        self._pause = _AFTER_A_FAILURE

    def note_sent(self, task_id: str, *, is_operation: bool) -> None:
        """Postgres is not asked about a result that may yet come in time, or a plain task's."""
        self._wait(task_id, _BETWEEN_LOOKS if is_operation else math.inf)

    def note_forgotten(self, task_id: str) -> None:
        self._wait(task_id, math.inf)

    def find(self, task_ids: Iterable[str]) -> dict[str, dict[str, Any]]:
        """As a result backend would give them."""
        now = time.monotonic()
        due = [each for each in task_ids if self._next_look.get(each, 0.0) <= now]
        due = [each for each in due if isinstance(each, str) and each.isprintable()]
        if not due or now < self._paused_until:
            return {}
        try:
            outcomes = self._look_up(due)
        except Exception as error:  # a process that only reads results needs no Postgres
            self._paused_until = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)  # each try may take seconds
            logger.debug("Postgres was not asked for lost results: %s", describe(error))
            return {}
        self._pause = _AFTER_A_FAILURE
        for task_id in due[:_MOST_REMEMBERED]:
            if task_id not in outcomes:
                self._wait(task_id, _BETWEEN_LOOKS)
        return {task_id: _as_meta(task_id, outcome) for task_id, outcome in outcomes.items()}

    def _wait(self, task_id: str, seconds: float) -> None:
        self._next_look[task_id] = time.monotonic() + seconds
        if len(self._next_look) > _MOST_REMEMBERED:
            with suppress(KeyError):  # another thread is at it too
                self._next_look.popitem(last=False)


def _as_meta(task_id: str, outcome: "Outcome") -> dict[str, Any]:
    return {
        "task_id": task_id,
        "status": states.FAILURE if outcome.error else states.SUCCESS,
        "result": outcome.error or outcome.value,
        "traceback": None,
        "children": [],
        "date_done": outcome.at.isoformat(),
    }
