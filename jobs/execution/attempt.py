"""From a claim to its ending: runs the body, and records what became of it."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...models import events, operations, outbox, transitions
from ...models.operations import Record
from ...models.payload import Payload
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ...models.states import State
from ...models.transitions import Move
from ..base.codec import Receipts
from ..base.persistence import persistently
from ..base.text import describe, shortened
from ..definitions.policy import Effect, Policy, stored_policy
from ..errors import Unavailable
from ..operations import apply, endings
from ..operations.endings import Failure
from .context import CurrentOperation, serve
from .transaction import BodyTransaction, SessionTransaction

logger = logging.getLogger("onceproof")

Body = Callable[[CurrentOperation], Any]
_CAN_STILL_SUCCEED = (State.RUNNING, State.OUTCOME_UNKNOWN, State.PENDING, State.FAILED)


class Claim(NamedTuple):
    key: str
    token: str
    policy: Policy
    attempt: int = 1
    retries: int = 0
    generation: int = 0
    parent: str | None = None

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
        )


class Returned(NamedTuple):
    receipt: Payload
    value: Any


@dataclass(frozen=True)
class Ended:
    """The attempt did not simply succeed."""

    record: Record | None  # the operation afterwards
    failure: Failure | None = None
    is_ours: bool = True  # False if the attempt had been given up, so that its ending did not count


class Attempts:
    def __init__(self, database: Database, receipts: Receipts) -> None:
        self.database = database
        self.receipts = receipts
        self.begin: Callable[[], BodyTransaction] = lambda: SessionTransaction(database)
        # Crash tests set this, to stop the process at a named point.
        self.at_checkpoint: Callable[[str, str], None] | None = None

    def reached(self, checkpoint: str, key: str) -> None:
        if self.at_checkpoint:
            self.at_checkpoint(checkpoint, key)

    def run(
        self,
        claim: Claim,
        body: Body,
        classify: Callable[[BaseException], Failure],
        step: Callable[..., Any] | None = None,
    ) -> Returned | Ended:
        if claim.policy.effect is Effect.TRANSACTIONAL:
            outcome = self._run_in_transaction(claim, body, classify)
        else:
            returned = self.call(claim, body, classify, step=step)
            outcome = self.succeed(claim, returned) if isinstance(returned, Returned) else returned
        if isinstance(outcome, Failure):
            outcome = self.fail(claim, outcome)
        self.reached("recorded", claim.key)
        return outcome

    def call(
        self, claim: Claim, body: Body, classify: Callable[[BaseException], Failure], **offers: Any
    ) -> Returned | Failure:
        """Only runs the body."""
        self.reached("claimed", claim.key)
        try:
            returned = Returned(*self.receipts.pack(serve(self.context(claim), body, **offers)))
        except BaseException as error:
            return classify(error)
        self.reached("applied", claim.key)
        return returned

    def context(self, claim: Claim) -> CurrentOperation:
        parent = claim.parent
        ask = self._cancel_requested if parent is None else lambda _: self._cancel_requested(parent)
        return CurrentOperation(claim.key, claim.attempt, claim.generation, ask)

    def succeed(self, claim: Claim, returned: Returned) -> Returned | Ended:
        if claim.policy.effect is not Effect.STEPS:
            written = persistently(
                lambda: self._write_receipt(self.database, claim, returned), claim.key
            )
            if written:
                self.wake(claim, *written)
                return returned
        return persistently(lambda: self._succeed_slowly(claim, returned), claim.key)

    def succeed_together(
        self, claims: Mapping[str, Claim], returns: Mapping[str, Returned]
    ) -> dict[str, Returned | Ended]:
        """One statement for the members of a batch, which share a token."""
        if not returns:
            return {}
        first = claims[next(iter(returns))]
        receipts = {key: returned.receipt for key, returned in returns.items()}
        awaited = persistently(
            lambda: transitions.write_receipts(self.database, first.token, receipts), first.key
        )
        outcomes: dict[str, Returned | Ended] = {}
        for key, returned in returns.items():
            if key in awaited:
                self.wake(claims[key], *awaited[key])
            outcomes[key] = returned if key in awaited else self.succeed(claims[key], returned)
            self.reached("recorded", key)
        return outcomes

    def fail(self, claim: Claim, failure: Failure) -> Ended:
        has_tried = False

        def end() -> Ended:
            nonlocal has_tried
            while (record := operations.read(self.database, claim.key)) and _holds(claim, record):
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
                    outbox.wake_duplicates(self.database, [claim.key])
                if concurrency_key is not None:
                    outbox.wake_for_seats(
                        self.database, [concurrency_key], claim.policy.concurrency_limit
                    )

    def _end(self, record: Record, failure: Failure) -> Record | None:
        if record.parent is None:
            return apply.end_attempt(self.database, record, failure, in_hand=True)
        to = endings.after_step(record, stored_policy(record.policy), failure)
        return transitions.move(self.database, record, to)

    def _run_in_transaction(
        self, claim: Claim, body: Body, classify: Callable[[BaseException], Failure]
    ) -> Returned | Ended | Failure:
        transaction = persistently(self.begin, claim.key)
        written = None
        try:
            outcome = returned = self.call(claim, body, classify, session=transaction.session)
            if isinstance(returned, Returned):
                is_at_receipt = False
                try:
                    executor = transaction.finish_body()
                    is_at_receipt = True
                    written = self._write_receipt(executor, claim, returned)
                    is_at_receipt = False
                    if written:
                        self.reached("uncommitted", claim.key)
                        transaction.commit()
                except Exception as error:
                    written, outcome = None, classify(error)
                    if _is_transient(error) or (is_at_receipt and not _is_aborted(error)):
                        outcome = replace(endings.lost(describe(error)), error=error)
        finally:
            is_intact = transaction.close()
        if written:
            self.wake(claim, *written)
            return returned
        if isinstance(outcome, Returned):  # fenced out, and rolled back
            outcome = endings.lost("it had been given up")
        elif not is_intact and outcome.ending is endings.Ending.ERROR:
            outcome = replace(
                endings.lost(f"the connection broke ({outcome.text})"), error=outcome.error
            )
        # Only the row can tell whether a commit that was cut off went through.
        ended = self.fail(claim, outcome)
        record = ended.record
        if record and record.state is State.SUCCEEDED and record.claim == claim.token:
            self.wake(claim, record.has_waiters, record.concurrency_key)
            return returned if isinstance(returned, Returned) else Ended(record)
        return ended

    def _write_receipt(
        self, executor: Executor, claim: Claim, returned: Returned
    ) -> tuple[bool, str | None] | None:
        return transitions.write_receipt(
            executor,
            claim.key,
            claim.token,
            returned.receipt,
            in_transaction=executor is not self.database,
        )

    def _succeed_slowly(self, claim: Claim, returned: Returned) -> Returned | Ended:
        """For a parent of steps, a receipt whose acknowledgement was lost, and a late success."""
        while True:
            record = operations.read(self.database, claim.key)
            if record is None or record.claim != claim.token:
                self._report_late_result(claim, returned)
                return Ended(record, is_ours=False)
            if record.state not in _CAN_STILL_SUCCEED:
                self.wake(claim, record.has_waiters, record.concurrency_key)
                is_our_receipt = record.result == returned.receipt.text
                return returned if is_our_receipt else Ended(record, is_ours=False)
            is_late = record.state is not State.RUNNING
            if (
                is_late
                and apply.has_steps(record)
                and apply.unknown_steps(self.database, record.key)
            ):
                return Ended(record, is_ours=False)
            data = {"late": True} if is_late else {}
            to = Move(State.SUCCEEDED, result=returned.receipt, in_doubt=False, data=data)
            if record.parent is not None:
                moved = apply.move_step(self.database, record, to)
            else:
                moved = apply.move(self.database, record, to, in_hand=True)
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
        events.append(self.database, "operation.late_result", claim.key, data)

    def _cancel_requested(self, key: str) -> bool:
        try:
            return operations.is_cancel_requested(self.database, key)
        except Unavailable:  # an outage must not end the attempt that only wanted to know
            return False


def _holds(claim: Claim, record: Record) -> bool:
    return record.state is State.RUNNING and record.claim == claim.token


def _is_transient(error: Exception) -> bool:
    """Whether Postgres rolled back, as for a deadlock, and would take the same work later."""
    return str(getattr(getattr(error, "orig", error), "sqlstate", "")).startswith("40")


def _is_aborted(error: Exception) -> bool:
    """Whether the body had swallowed an error of its own, which ended the transaction."""
    return getattr(getattr(error, "orig", error), "sqlstate", "") == "25P02"
