"""One step: a child operation, fenced on its parent's attempt."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from ....models import operations, transitions
from ....models.flow import gates
from ....models.flow.restores import Witness
from ....models.operations import Record, Role
from ....models.states import State
from ....models.transitions import Claimant, NewStep
from ...base import stored_errors
from ...base.codec import OMITTED
from ...base.persistence import persistently
from ...base.text import describe
from ...definitions.policy import Effect, stored_policy
from ...errors import InvalidCall, KeyConflict, NotApplied, OperationFailed
from ...flow import breaker, pacing
from ...flow.pacing import Turn
from ...operations import endings
from ...operations.endings import Ending, Failure, Suspension
from ...operations.replies import Replies
from .. import reconcile
from ..attempt import Attempts, Work
from ..receipt import Claim, Ended, Returned
from .gate import Gate, suspended
from .options import Step, Surroundings

_ALSO_THE_PARENTS = (Ending.NOT_APPLIED, Ending.LOST, Ending.CONFLICT)


class Steps:
    def __init__(
        self,
        attempts: Attempts,
        replies: Replies,
        gate: Gate,
        claimant: Claimant,
        around: Surroundings,
        is_eager: bool,
    ) -> None:
        self.has_doubted = self.has_had_an_answer = False  # for the breaker
        self._around = around
        self._turns: dict[str, Turn] = {}
        self._attempts = attempts
        self._database = attempts.database
        self._replies = replies
        self._gate = gate
        self._claimant = claimant
        self._is_eager = is_eager
        self._for_the_parent: dict[int, Failure] = {}  # by the id of the error, which it keeps

    def meaning_of(self, error: BaseException | None) -> Failure | None:
        """An error that left a step unapplied, lost it or ended it means as much for the parent."""
        return self._for_the_parent.get(id(error))

    def run(self, new: NewStep, step: Step, record: Record | None) -> Any:
        """Returns its result, or raises its error, from the record if that has one."""
        while True:
            if record is None or record.state is State.PENDING:
                claim = self._claim(new, step, record)
                if not isinstance(claim, Claim):
                    record = claim
                    continue
                outcome = self._attempt(step, claim)
                if isinstance(outcome, Returned):
                    # As a replay will see it, so that the body takes the same path both times.
                    return self.result(new.key, *outcome.receipt)
                record = self._after(claim, outcome)
            elif record.state is State.OUTCOME_UNKNOWN and record.is_due:
                reconcile.ask(self._attempts, record, step.policy, step.reconcile)
                record = self._read(new.key)
            else:
                return self._replay(record)

    def result(self, key: str, content_type: str | None, text: str | None) -> Any:
        result = self._attempts.receipts.unpack(content_type, text)
        if isinstance(result, dict) and result.keys() == {OMITTED}:
            raise InvalidCall(
                f"The step {key!r} was applied, but {result[OMITTED]}. Have it return a little "
                "plain data, such as an id. To go on without this result, catch InvalidCall."
            )
        return result

    def _claim(self, new: NewStep, step: Step, seen: Record | None) -> Claim | Record | None:
        """Its claim if it is to run, and else the step as it now stands."""
        if seen and not (seen.is_due or self._is_eager):
            name = seen.key.removeprefix(f"{new.parent}#")
            self._gate.suspend(Suspension(f"the next try of the step {name!r}", seen.due_at))
        why = seen and endings.unsafe_to_repeat(seen, stored_policy(seen.policy), step.policy)
        if seen and why:
            doubt = endings.unknown(step.policy, why)
            persistently(partial(transitions.move, self._database, seen, doubt), new.key)
            return self._read(new.key)
        if step.rate or step.rate_key:
            self._keep_to_rate(new, step)
        claimant = self._claimant._replace(policy=step.policy.text)
        revision = seen.revision if seen else 0
        asked_at = time.monotonic()
        claimed = self._gate.begin(partial(self._write_claim, new, step, revision, claimant))
        # Frozen or cut off for so long, it may have been given up.
        if claimed and time.monotonic() - asked_at <= claimant.ttl / 2:
            attempt, retries, generation, at = claimed
            if step.policy.effect is Effect.AT_MOST_ONCE:
                self._around.witnesses.latest = Witness(new.key, attempt, at)
            policy = step.policy
            return Claim(new.key, claimant.token, policy, attempt, retries, generation, new.parent)
        record = self._read(new.key)
        if record and record.parent != new.parent:
            raise KeyConflict(f"{new.key!r} is another operation's key. Rename the step.")
        if not (record and record.state is State.RUNNING and record.claim == claimant.token):
            self._gate.explain_refusal()
            return record
        if step.policy.effect is Effect.AT_MOST_ONCE:
            self._around.witnesses.note(record)
        return Claim.of(record, step.policy)

    def _write_claim(
        self, new: NewStep, step: Step, revision: int, claimant: Claimant
    ) -> tuple[int, int, int, float] | None:
        """The claim becomes this process's witness, so it must not hide the loss of the last.

        This attempt remembers its steps, and goes on. It is a replay that would repeat them.
        """
        witnesses = self._around.witnesses
        witness = witnesses.latest if step.policy.effect is Effect.AT_MOST_ONCE else None
        claimed = transitions.claim_step(self._database, new, revision, claimant, witness)
        if claimed or witness is None:
            return claimed
        witnesses.check()
        return transitions.claim_step(self._database, new, revision, claimant, None)

    def _keep_to_rate(self, new: NewStep, step: Step) -> None:
        """The workflow's message waits at the step's gate."""
        at = pacing.obstruction(self._rate_key(step), step.rate)
        while self._gate.ending is None:
            if step.rate:
                rate = step.rate._replace(owner=f"{self._around.task}#{step.rate}")
                take = partial(pacing.take_turn, self._database, at.gate, rate, new.parent)
                if turn := persistently(take, new.key):
                    self._turns[new.key] = turn
                    return
            else:
                gate = persistently(partial(gates.read, self._database, [at.gate]), new.key)
                if not (gate and gate[at.gate].is_throttled):
                    return
            if not self._is_eager:
                why = f"its turn under the rate key {self._rate_key(step)!r}"
                self._gate.suspend(Suspension(why, held_at=at))
            time.sleep(pacing.LEAD)

    def _rate_key(self, step: Step) -> str:
        if step.rate_key or step.rate:
            return step.rate_key or f"{self._around.task}#"
        return self._around.rate_key()

    def _attempt(self, step: Step, claim: Claim) -> Returned | Ended:
        work = Work(step.function, partial(_classify, step))
        if turn := self._turns.pop(claim.key, None):
            claim = claim._replace(turn=turn)
        with self._attempts.open(claim, work) as attempt:
            outcome = attempt.record(attempt.run())
        failure = outcome.failure if isinstance(outcome, Ended) else None
        self.has_doubted |= failure is not None and breaker.counts(step.policy, failure)
        self.has_had_an_answer |= failure is None or failure.ending is Ending.REFUSED
        if failure and failure.throttle:
            gate = gates.RATE + self._rate_key(step)
            persistently(partial(gates.throttle, self._database, gate, failure.throttle), claim.key)
            time.sleep(failure.throttle if self._is_eager else 0)
        return outcome

    def _after(self, claimed: Claim, outcome: Ended) -> Record:
        """Raises the attempt's error, if that is what the body is to see."""
        record, failure = outcome.record, outcome.failure
        if record is None:
            self._gate.give_up()
        if failure is None or failure.error is None:
            return record
        may_retry = record.retries > claimed.retries or endings.is_free(record, failure)
        is_retried = outcome.is_ours and record.state is State.PENDING and may_retry
        is_told = record.state in (State.PENDING, State.FAILED) and not _was_settled(record)
        is_raised = outcome.is_ours and is_told and not is_retried
        if not is_raised or record.role == Role.UNDO:  # no body is there to get an undo's
            who = f"Attempt {claimed.attempt}"
            self._attempts.recorder.absorb(record, who, failure.error, is_retried=is_retried)
        if is_raised:
            raise self._for_the_body(record, failure.error, failure)
        return record

    def _replay(self, record: Record) -> Any:
        if record.state is State.RUNNING:
            self._gate.give_up()
        if record.state is State.OUTCOME_UNKNOWN:
            # Whatever the body makes of this would be a guess.
            self._gate.close(suspended(Suspension()))
            raise self._replies.error_for(record)
        if record.state is State.SUCCEEDED and not record.is_passed:
            return self.result(record.key, record.result_type, record.result)
        error = stored_errors.load(record.raised) if record.raised else None
        error = error or self._replies.error_for(record._replace(state=State.FAILED))
        if _was_settled(record):
            said = {"reason": str(error), "retry": False, "countdown": None}
            stated = {} if hasattr(error, "state") else {"state": str(State.FAILED)}
            error = stored_errors.also_as(error, (OperationFailed, NotApplied), **said, **stated)
        raise self._for_the_body(record, error, None)

    def _for_the_body(
        self, record: Record, error: BaseException, failure: Failure | None
    ) -> BaseException:
        if record.state is not State.PENDING:  # so no retry of the parent could change it
            self._for_the_parent[id(error)] = Failure(Ending.REFUSED, describe(error), error)
        elif failure and failure.ending in _ALSO_THE_PARENTS:
            self._for_the_parent[id(error)] = failure
        if not record.is_passed:
            self._gate.saw(record, error)
        return error

    def _read(self, key: str) -> Record | None:
        """With a lock, which a standby that lags would refuse."""
        return persistently(partial(operations.read, self._database, key, lock=True), key)


def _classify(step: Step, error: BaseException) -> Failure:
    failure = endings.classify(error, step.not_applied_on)
    is_retried = failure.ending is Ending.ERROR and isinstance(error, step.autoretry_for)
    return replace(failure, ending=Ending.RETRY) if is_retried else failure


def _was_settled(step: Record) -> bool:
    """It was unknown, and a person or `reconcile` has found that it was not applied."""
    return step.state is State.FAILED and step.maybe_applied and not step.in_doubt
