"""The checks before a claim, in their order. Each says "go", or sees to it that the message waits.

The last, for a seat under the concurrency key, is part of the claim itself.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any

from ...models import outbox_writes
from ...models.flow import gates, held_messages
from ...models.flow.gates import Gate
from ...models.flow.held_messages import Obstruction
from ...models.flow.restores import Witness
from ...models.operations import Record
from ...models.postgres.database import Database
from ..flow import breaker, debounce, pacing
from ..flow.pacing import Turn
from ..liveness.witnesses import Witnesses
from ..operations import approval
from .delivery import Delivery, Mode

_SOONEST_LOOK, _LATEST_LOOK = 0.25, 5.0


class Verdict(Enum):
    GO = auto()
    WAIT = auto()
    CHANGED = auto()  # the operation must be looked at again


class Checks:
    """For one look at a pending operation."""

    def __init__(
        self,
        database: Database,
        witnesses: Witnesses,
        ttl: float,
        delivery: Delivery,
        record: Record,
        call: tuple[Sequence[Any], Mapping[str, Any]],
    ) -> None:
        self.turn: Turn | None = None
        self.witness: Witness | None = None  # which must still stand at the claim
        self._database = database
        self._witnesses = witnesses
        self._ttl = ttl
        self._is_inline = delivery.mode is not Mode.WORKER
        self._definition = definition = delivery.definition
        self._record = record
        self._call = call
        self._task = Obstruction(gates.TASK + definition.name)
        self._restore = Obstruction(gates.RESTORE + definition.name)
        self._rate = pacing.obstruction(definition.rate_key(*call), definition.rate)

    def run(self) -> Verdict:
        checks: list[Callable[[], Verdict]] = [
            self._has_approval,
            self._is_newer_than_a_restore,
            self._is_not_paused,
            self._is_not_throttled,
            self._follows_earlier_run,
            self._passes_the_breaker,
            self._keeps_to_its_rate,
        ]
        return next((it for check in checks if (it := check()) is not Verdict.GO), Verdict.GO)

    @property
    def is_watched(self) -> bool:
        """Whether the breaker needs to hear of a success."""
        gate = self._gates.get(self._task.gate)
        return gate is not None and gate.failures > 0

    @cached_property
    def _gates(self) -> dict[str, Gate]:
        return gates.read(self._database, [self._task.gate, self._restore.gate, self._rate.gate])

    def _has_approval(self) -> Verdict:
        policy, record = self._definition.policy, self._record
        if not policy.review or approval.is_approved(self._database, record.key):
            return Verdict.GO
        arguments = self._definition.bind(*self._call)
        if approval.open_review(self._database, record, arguments, policy.review_timeout):
            return Verdict.CHANGED
        # A todo with the same key has a review open, or the operation has just changed.
        return self._postpone(self._ttl)

    def _follows_earlier_run(self) -> Verdict:
        quiet, record = self._definition.debounce, self._record
        if not quiet or record.attempt:
            return Verdict.GO
        if (earlier := debounce.run_before(self._database, record)) is None:
            return Verdict.GO
        soon = min(max(quiet / 2, _SOONEST_LOOK), _LATEST_LOOK)
        due_in = (earlier.due_at - earlier.now).total_seconds() if earlier.due_at else 0.0
        return self._postpone(max(min(due_in, quiet), soon))  # that one may be cancelled

    def _is_newer_than_a_restore(self) -> Verdict:
        if not self._definition.may_repeat:
            self.witness = self._witnesses.check()
        gate = self._gates.get(self._restore.gate)
        if gate is None or not gate.was_paused_after(self._record.created_at):
            return Verdict.GO
        if self._definition.may_repeat:  # the worker that noticed did not know the task
            gates.lift(self._database, self._restore.gate)
            return Verdict.GO
        return self._hold(self._restore)

    def _is_not_paused(self) -> Verdict:
        gate = self._gates.get(self._task.gate)
        return self._hold(self._task) if gate and gate.paused_at else Verdict.GO

    def _is_not_throttled(self) -> Verdict:
        gate = self._gates.get(self._rate.gate)
        return self._hold(self._rate) if gate and gate.is_throttled else Verdict.GO

    def _passes_the_breaker(self) -> Verdict:
        """A caller who waits in person gets the provider's own answer, and serves as a probe."""
        gate = self._gates.get(self._task.gate)
        if gate is None or gate.tripped_at is None or self._is_inline:
            return Verdict.GO
        if self._definition.policy.breaker is None:  # a deploy has turned it off
            breaker.note_answer(self._database, self._definition.name)
            return Verdict.GO
        return Verdict.GO if breaker.take_probe(self._database, gate) else self._hold(self._task)

    def _keeps_to_its_rate(self) -> Verdict:
        if rate := self._definition.rate:
            self.turn = pacing.take_turn(self._database, self._rate.gate, rate, self._record.key)
            if self.turn is None:
                return self._hold(self._rate)
        return Verdict.GO

    def _hold(self, at: Obstruction) -> Verdict:
        held_messages.hold(self._database, self._record, at)
        return Verdict.WAIT

    def _postpone(self, seconds: float) -> Verdict:
        outbox_writes.postpone(self._database, self._record, seconds)
        return Verdict.WAIT
