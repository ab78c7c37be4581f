"""The sweeper: bounded chores, each on its own period. It writes rows, and never publishes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .loops import Health


@dataclass
class Chore:
    name: str
    period: float
    # Returns True if it had more work than one pass may do.
    run_once: Callable[[], object]
    due_at: float = field(default=0.0, init=False)
    health: Health = field(init=False)

    def __post_init__(self) -> None:
        self.health = Health(self.name)


class Sweeper:
    def __init__(self, chores: list[Chore]) -> None:
        self.chores = chores

    def run_once(self) -> float:
        """Does the chores that are due. Returns the seconds until the next one is."""
        for chore in self.chores:
            if chore.due_at <= time.monotonic():
                has_more = self._do(chore)
                chore.due_at = time.monotonic() + (0.0 if has_more else chore.period)
        return min(chore.due_at for chore in self.chores) - time.monotonic()

    def report(self) -> dict[str, Any]:
        return {chore.name: chore.health.report() for chore in self.chores}

    def _do(self, chore: Chore) -> bool:
        try:
            has_more = chore.run_once() is True
        except Exception as error:
            chore.health.failed(error)
            return False
        chore.health.passed()
        return has_more
