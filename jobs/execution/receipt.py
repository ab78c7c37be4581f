"""Recording how an attempt ended. Every write is fenced on its claim, and outlasts an outage."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...models import events, moves, operations, outbox_writes, transitions
from ...models.moves import Transition
from ...models.operations import Record
from ...models.payload import Payload
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base import stored_errors
from ..base.persistence import persistently
from ..base.text import shortened
from ..definitions.policy import Effect, Policy, stored_policy
from ..errors import Unavailable
from ..flow.pacing import Turn
from ..operations import apply, endings
from ..operations.endings import Failure
from ..operations.leftovers import unsettled_steps

logger = logging.getLogger("onceproof")

_CAN_STILL_SUCCEED = (*Transition.SUCCEED.sources, *Transition.SUCCEED_LATE.sources)

Written = tuple[bool, str | None]  # whether duplicates wait, and the concurrency key that is free


class Claim(NamedTuple):
    key: str
    token: str
    policy: Policy
    attempt: int = 1
    retries: int = 0
    generation: int = 0
    parent: str | None = None
    concurrency_key: str | None = None
    is_undoing: bool = False
    is_watched: bool = False  # by the breaker, which has counted failures of its task
    turn: Turn | None = None  # under its rate
    arguments: tuple[Sequence[Any], Mapping[str, Any]] | None = None  # None for the delivery's
    # In a pack: writes its receipt, and may claim the next member in the same commit.
    write_and_go_on: "Callable[[Claim, Returned], Written | None] | None" = None

    @classmethod
    def of(cls, record: Record, policy: Policy) -> "Claim":
        assert record.claim is not None
        return cls(
            record.key,
            record.claim,
            policy,
            record.attempt,
            record.retries,
            record.generation,
            record.parent,
            record.concurrency_key,
            record.undoing is not None,
        )


class Continued(NamedTuple):
    """What a body returns if more must be recorded in the commit of its receipt."""

    record: Callable[[Executor], None]
    receipt: Payload | None = None


class Returned(NamedTuple):
    receipt: Payload
    value: Any
    record_more: Callable[[Executor], None] | None = None


@dataclass(frozen=True)
class Ended:
    """The attempt did not simply succeed."""

    record: Record | None  # the operation afterwards
    failure: Failure | None = None
    is_ours: bool = True  # False if the attempt had been given up, so that its ending did not count


class Recorder:
    def __init__(self, database: Database) -> None:
        self._database = database

    def succeed(self, claim: Claim, returned: Returned) -> Returned | Ended:
        write: Callable[[Claim, Returned], Written | None] = self._write_alone
        if claim.policy.effect is Effect.STEPS:
            write = self._write_parents
        elif claim.write_and_go_on and not returned.record_more:
            write = claim.write_and_go_on
        if written := persistently(lambda: write(claim, returned), claim.key):
            self.wake(claim, *written)
            return returned
        return persistently(lambda: self._succeed_slowly(claim, returned), claim.key)

    def fail(self, claim: Claim, failure: Failure) -> Ended:
        has_tried = False

        def end() -> Ended:
            nonlocal has_tried
            while (record := self._read(claim)) and _holds(claim, record):
                has_tried = True
                if ended := self._end(record, failure):
                    return Ended(ended, failure)
            # If an earlier try was cut off, it may be what ended the attempt.
            return Ended(
                record, failure, has_tried and record is not None and record.claim == claim.token
            )

        if failure.error is None or isinstance(failure.error, Exception):
            return persistently(end, claim.key)
        # The process is being stopped, and must not wait. The sweeper ends what this cannot.
        with suppress(Exception):
            end()
        raise failure.error

    def wake(self, claim: Claim, has_waiters: bool, concurrency_key: str | None) -> None:
        if has_waiters or concurrency_key is not None:
            with suppress(Unavailable):  # the relay finds them a little later
                if has_waiters:
                    outbox_writes.wake_duplicates(self._database, [claim.key])
                if concurrency_key is not None:
                    outbox_writes.wake_for_seats(
                        self._database, [concurrency_key], claim.policy.concurrency_limit
                    )

    def _read(self, claim: Claim) -> Record | None:
        """A standby that lags would not show the claim, but it refuses to lock."""
        record = operations.read(self._database, claim.key)
        if record and record.claim == claim.token:
            return record
        return operations.read(self._database, claim.key, lock=True)

    def _end(self, record: Record, failure: Failure) -> Record | None:
        if record.parent is None:
            return apply.end_attempt(self._database, record, failure, in_hand=True)
        to = endings.after_step(record, stored_policy(record.policy), failure)
        raised = stored_errors.dump(failure.error)
        return transitions.move(self._database, record, replace(to, raised=raised))

    def write_receipt(self, executor: Executor, claim: Claim, returned: Returned) -> Written | None:
        written = transitions.write_receipt(
            executor,
            claim.key,
            claim.token,
            returned.receipt,
            in_transaction=executor is not self._database,
        )
        if written and returned.record_more:
            returned.record_more(executor)
        return written

    def _write_alone(self, claim: Claim, returned: Returned) -> Written | None:
        with self._for(returned) as executor:
            return self.write_receipt(executor, claim, returned)

    def _write_parents(self, claim: Claim, returned: Returned) -> Written | None:
        if returned.record_more:
            return None
        return transitions.write_receipt_of_parent(
            self._database, claim.key, claim.token, returned.receipt
        )

    def _for(self, returned: Returned) -> AbstractContextManager[Executor]:
        return self._database.atomic() if returned.record_more else nullcontext(self._database)

    def _succeed_slowly(self, claim: Claim, returned: Returned) -> Returned | Ended:
        """For steps left behind, a receipt whose acknowledgement was lost, and a late success."""
        while True:
            record = self._read(claim)
            if record is None or record.claim != claim.token:
                self._report_late_result(claim, returned)
                return Ended(record, is_ours=False)
            if record.state not in _CAN_STILL_SUCCEED:
                self.wake(claim, record.has_waiters, record.concurrency_key)
                is_our_receipt = record.result == returned.receipt.text
                return returned if is_our_receipt else Ended(record, is_ours=False)
            is_late = record.state is not State.RUNNING
            if record.undoing is not None or (
                is_late and apply.has_steps(record) and unsettled_steps(self._database, record.key)
            ):
                return Ended(record, is_ours=False)
            to = (moves.succeed_late if is_late else moves.succeed)(returned.receipt)
            with self._for(returned) as executor:
                if record.parent is not None:
                    moved = apply.move_step(executor, record, to)
                else:
                    moved = apply.move(executor, record, to, in_hand=True)
                if moved and moved.state is State.SUCCEEDED and returned.record_more:
                    returned.record_more(executor)
            if moved:
                return returned if moved.state is State.SUCCEEDED else Ended(moved)

    def _report_late_result(self, claim: Claim, returned: Returned) -> None:
        logger.error(
            "Attempt %d of %r succeeded after another attempt had taken over. "
            "Check whether its effect was applied twice.",
            claim.attempt,
            claim.key,
        )
        data = {"attempt": claim.attempt, "result": shortened(returned.receipt.text)}
        events.append(self._database, "operation.late_result", claim.key, data)


def _holds(claim: Claim, record: Record) -> bool:
    return record.state is State.RUNNING and record.claim == claim.token
