"""A relay's work at the gates: lets through as many held messages as can start."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from ...models.flow import gates, held_messages, starts
from ...models.flow.gates import Gate
from ...models.flow.held_messages import End
from ...models.postgres.database import Database
from ..definitions.task import Definition
from . import breaker, pacing

_GATES_AT_ONCE = 50
_MOST_AT_ONCE = 500
_LEASE = 2.0
# One that has not started by then stands in a queue that nobody serves, and keeps no other waiting.
_ON_ITS_WAY_FOR = 5.0
_SOONEST = timedelta(seconds=0.01)
_UNTIL_A_PROBE_HAS_ARRIVED = timedelta(seconds=0.5)
_AFTER_A_RELAPSE = 20  # on their way at once
# A relay hears of a gate whenever it waits. One that never has to wait looks this often.
_WHILE_BUSY = 0.25


class Releases:
    def __init__(self, database: Database, lead: float) -> None:
        self.has_let_through = False
        self._database = database
        self._lead = timedelta(seconds=lead)
        self._look_at = 0.0
        self._tidy_from = ""

    def expect(self, seconds: float | None) -> None:
        """Postgres has said when the next gate is to be looked at."""
        wait = float("inf") if seconds is None else seconds
        self._look_at = time.monotonic() + wait

    def note_busy(self) -> None:
        self._look_at = min(self._look_at, time.monotonic() + _WHILE_BUSY)

    def run_if_due(self) -> None:
        if time.monotonic() < self._look_at:
            return
        due = gates.take_looks(self._database, _GATES_AT_ONCE, _LEASE)
        waits = [0.0 if len(due) == _GATES_AT_ONCE else _WHILE_BUSY]
        for gate in due:
            again = self._look(gate)
            gates.look_again(self._database, gate, again)
            waits += [(again - gate.now).total_seconds()] if again else []
        self.expect(min(waits))

    def tidy(self, definition_of: Callable[[str], Definition | None]) -> None:
        """Also frees a line from a rate that a deploy has changed."""
        self._tidy_from, rates = gates.delete_idle(self._database, self._tidy_from, 1_000)
        for task, most, period in rates:
            if definition := definition_of(task):
                now = definition.rate[:2] if definition.rate else (None, None)
                if now != (most, period):
                    gates.change_rate(self._database, task, *now)

    def _look(self, gate: Gate) -> datetime | None:
        """Returns when to look again."""
        if gate.paused_at is not None:
            return None
        if gate.is_throttled:
            return gate.throttled_until
        if gate.tripped_at is not None:
            return self._probe(gate)
        if gate.most and gate.period:
            return self._at_its_rate(gate, gate.most, gate.period)
        if gate.is_relapse and breaker.was_released_lately(gate):
            # Bad jobs stand first in line, and would trip it again before any good one has run.
            # Those that go together run oldest first, so they must be too few to do the same.
            room = min(gate.most or _AFTER_A_RELAPSE, _AFTER_A_RELAPSE) - self._on_their_way(gate)
            return gate.now + 2 * _SOONEST if self._let_through(gate, room, End.NEWEST) else None
        has_more = self._let_through(gate, _MOST_AT_ONCE, End.OLDEST, is_counted=False)
        return gate.now if has_more else None

    def _probe(self, gate: Gate) -> datetime | None:
        """Not from the front, where the jobs that have tripped it have their like."""
        if gate.probe_at is not None and gate.probe_at > gate.now:
            return gate.probe_at
        end = End.ANYWHERE if gate.probes % 2 else End.NEWEST
        has_more = self._let_through(gate, 1 - self._on_their_way(gate), end)
        return gate.now + _UNTIL_A_PROBE_HAS_ARRIVED if has_more else None

    def _at_its_rate(self, gate: Gate, most: int, period: float) -> datetime | None:
        promised = self._on_their_way(gate, also_running=True)
        first = gate.started + 1 - most + promised
        last = min(first + _MOST_AT_ONCE - 1, gate.started)
        earlier = starts.between(self._database, gate.name, first, last)
        spacing = timedelta(seconds=period + pacing.margin(period))
        # When each of the next messages is to be let through.
        times = [
            earlier[number] + spacing - self._lead if number in earlier else gate.now
            for number in range(first, last + 1)
        ]
        room = next((place for place, at in enumerate(times) if at > gate.now), len(times))
        if not self._let_through(gate, room, End.OLDEST):
            return None
        if room < len(times):
            return max(times[room], gate.now + _SOONEST)
        # The next time depends on a start that has yet to be made, a period before it.
        is_cut_short = room == _MOST_AT_ONCE
        return gate.now if is_cut_short else gate.now + timedelta(seconds=min(period / 10, 1.0))

    def _on_their_way(self, gate: Gate, *, also_running: bool = False) -> int:
        return held_messages.on_their_way(
            self._database, gate.name, _ON_ITS_WAY_FOR, also_running=also_running
        )

    def _let_through(self, gate: Gate, room: int, end: End, *, is_counted: bool = True) -> bool:
        """Whether any are left."""
        count, has_more = held_messages.let_through(
            self._database, gate.name, max(room, 0), end, is_counted=is_counted
        )
        self.has_let_through = self.has_let_through or count > 0
        return has_more
