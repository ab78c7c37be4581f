"""Keeping to a rate, also as a clock outside Postgres sees it."""

import time
from typing import NamedTuple

from ...models.flow import gates, starts
from ...models.flow.held_messages import Obstruction
from ...models.flow.starts import Start
from ...models.postgres.statement import Executor
from ..definitions.rates import Rate
from ..errors import Throttled, Unavailable

# A message is let through this long before its start is free, to make up for its way to a worker.
LEAD = 0.05
_TRIES_TO_BE_ON_TIME = 5
_PERIODS_FOR_ANOTHER = 10  # after a stall, every process may want one


def margin(period: float) -> float:
    """Added to each period, for the moment between a start and the call that it is for."""
    return min(0.025 * period, 1.0)


def obstruction(rate_key: str, rate: Rate | None) -> Obstruction:
    return Obstruction(gates.RATE + rate_key, *(rate[:2] if rate else ()))


class Turn(NamedTuple):
    """A start that has been taken, and whose time has come."""

    gate: str
    rate: Rate
    key: str
    start: Start
    not_before: float  # by the monotonic clock

    def begin(self, executor: Executor) -> None:
        """Call it last thing before the body.

        A start that is late counts from now. One that has missed its period waits for another.
        If it can do neither, the attempt ends as a throttled one does, with no retry spent.
        """
        turn, period = self, self.rate.period
        patience = _PERIODS_FOR_ANOTHER * period
        try:
            for _ in range(_TRIES_TO_BE_ON_TIME):
                if (now := time.monotonic()) - turn.not_before <= margin(period) / 3:
                    return
                if starts.put_off(executor, self.gate, self.rate.most, turn.start):
                    turn = turn._replace(not_before=now)
                elif another := take_turn(executor, self.gate, self.rate, self.key, patience):
                    turn = another
                else:
                    raise Throttled(0)
        except Unavailable as error:
            raise Throttled(0) from error


def take_turn(
    executor: Executor, gate: str, rate: Rate, key: str, patience: float = LEAD
) -> Turn | None:
    """`key` is the operation whose message may have been let through."""
    asked_at, spacing = time.monotonic(), rate.period + margin(rate.period)
    start = starts.take(executor, gate, key, rate.owner, rate[:2], spacing, patience)
    if start is None:
        return None
    time.sleep(start.wait)
    return Turn(gate, rate, key, start, asked_at + start.wait)
