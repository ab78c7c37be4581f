"""Keeping to a rate, also as a clock outside Postgres sees it."""

import time
from contextlib import suppress
from typing import NamedTuple

from ...models import gates, starts
from ...models.held_messages import Obstruction
from ...models.postgres.statement import Executor
from ...models.starts import Start
from ..definitions.rates import Rate
from ..errors import Unavailable

# A message is let through this long before its start is free, to make up for its way to a worker.
LEAD = 0.05
_TRIES_TO_BE_ON_TIME = 5


def margin(period: float) -> float:
    """Added to each period, for the moment between a start and the call that it is for."""
    return min(0.025 * period, 1.0)


def obstruction(rate_key: str, rate: Rate | None) -> Obstruction:
    return Obstruction(gates.RATE + rate_key, *(rate or ()))


class Turn(NamedTuple):
    """A start that has been taken, and whose time has come."""

    gate: str
    start: Start
    not_before: float  # by the monotonic clock
    tolerance: float

    def begin(self, executor: Executor) -> None:
        """Call it last thing before the body. A start that is late counts from now."""
        stamped_at = self.not_before
        with suppress(Unavailable):
            for _ in range(_TRIES_TO_BE_ON_TIME):
                if (now := time.monotonic()) - stamped_at <= self.tolerance:
                    return
                starts.put_off(executor, self.gate, self.start)
                stamped_at = now


def take_turn(executor: Executor, gate: str, rate: Rate, key: str) -> Turn | None:
    """Waits for `LEAD` at most. `key` is the operation whose message may have been let through."""
    asked_at, slack = time.monotonic(), margin(rate.period)
    start = starts.take(executor, gate, key, rate.most, rate.period + slack, LEAD)
    if start is None:
        return None
    time.sleep(start.wait)
    return Turn(gate, start, asked_at + start.wait, slack / 3)
