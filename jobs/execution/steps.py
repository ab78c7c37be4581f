"""`op.step()`: each effect of a body as a child operation, fenced on its parent's attempt."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ...models import operations, transitions
from ...models.operations import Record
from ...models.states import State
from ...models.transitions import Claimant
from ..base.codec import OMITTED
from ..base.persistence import persistently
from ..definitions.keys import step_key
from ..definitions.options import Options, yields
from ..definitions.parameters import signature_of
from ..definitions.policy import Effect, Policy, stored_policy
from ..errors import InvalidCall, KeyConflict, OnceproofError, SetupError
from ..operations import endings
from ..operations.endings import Ending, Failure
from ..operations.replies import Replies
from . import reconcile
from .attempt import Attempts, Body, Work
from .context import CurrentOperation
from .receipt import Claim, Returned

_STEP_OPTIONS = ("effect", "reconcile", "not_applied_on", "settle_time", "key_window")
_ALSO_THE_PARENTS = (Ending.NOT_APPLIED, Ending.LOST, Ending.CONFLICT)


class GivenUp(OnceproofError):
    """This attempt no longer holds its operation, so it may start no further step."""


class Steps:
    """The steps of one attempt."""

    def __init__(
        self,
        attempts: Attempts,
        replies: Replies,
        parent: Claim,
        claimant: Claimant,
        not_applied_on: tuple[type[BaseException], ...],
    ) -> None:
        self._attempts = attempts
        self._database = attempts.database
        self._replies = replies
        self._parent = parent
        self._claimant = claimant
        self._not_applied_on = not_applied_on
        self._used: set[str] = set()
        self._failures: list[Failure] = []
        self._refusal: GivenUp | None = None
        self._doubt: Exception | None = None

    def watch(self, body: Body) -> Body:
        """A body that was refused a step has not done its work, even if it catches the error."""

        def watched(operation: CurrentOperation) -> Any:
            value = body(operation)
            if self._refusal:
                raise self._refusal
            return value

        return watched

    def classify(self, error: BaseException) -> Failure:
        """An error that left a step unapplied, or lost it, means the same for the parent."""
        if error is self._doubt:
            # It stays unknown with its step, unless that has been settled since the body looked.
            return endings.classify(endings.Requeued(error, 0.0), ())
        for failure in self._failures:
            if failure.error is error and failure.ending in _ALSO_THE_PARENTS:
                return failure
        return endings.classify(error, self._not_applied_on)

    def run(self, name: str, function: Body, given: Mapping[str, Any]) -> Any:
        key = step_key(self._parent.key, name)
        options = self._options(key, function, given)
        policy = replace(options.policy(), max_retries=self._parent.policy.max_retries)
        not_applied_on = options.error_types("not_applied_on") + self._not_applied_on
        if key in self._used:
            raise InvalidCall(
                f"The step name {name!r} is used twice in {self._parent.key!r}. "
                "Give each step its own, for example with the id of what it handles."
            )
        self._used.add(key)
        question = _taking_the_step(options.function("reconcile"))
        admit = partial(persistently, partial(self._admit, key, policy), key)
        while True:
            asked_at = time.monotonic()
            record = admit()
            if isinstance(record, Record) and time.monotonic() - asked_at > self._claimant.ttl / 2:
                record = admit()  # frozen or cut off for so long, it may have been given up
            if isinstance(record, OnceproofError):
                raise record
            if record.state is State.OUTCOME_UNKNOWN and record.is_due:
                reconcile.ask(self._attempts, record, policy, question)
                continue
            if record.state is State.SUCCEEDED:
                return self._result(key, record.result_type, record.result)
            if record.state is not State.RUNNING:
                error = self._replies.error_for(record)
                self._doubt = error if record.state is State.OUTCOME_UNKNOWN else None
                raise error
            work = Work(function, lambda error: endings.classify(error, not_applied_on))
            with self._attempts.open(Claim.of(record, policy), work) as attempt:
                outcome = attempt.record(attempt.run())
            if isinstance(outcome, Returned):
                # As a re-run will see it, so that the body takes the same path both times.
                return self._result(key, *outcome.receipt)
            is_unknown = outcome.record and outcome.record.state is State.OUTCOME_UNKNOWN
            if outcome.is_ours and not is_unknown and outcome.failure and outcome.failure.error:
                self._failures.append(outcome.failure)
                raise outcome.failure.error

    def _result(self, key: str, content_type: str | None, text: str | None) -> Any:
        result = self._attempts.receipts.unpack(content_type, text)
        if isinstance(result, dict) and result.keys() == {OMITTED}:
            raise InvalidCall(
                f"The step {key!r} was applied, but {result[OMITTED]}. Have it return a little "
                "plain data, such as an id. To go on without this result, catch InvalidCall."
            )
        return result

    def _admit(self, key: str, policy: Policy) -> Record | OnceproofError:
        """The step, claimed by this attempt if it is to run; or why it may not."""
        claimant = self._claimant._replace(policy=policy.text)
        while True:
            record = operations.read(self._database, key)
            if record is not None:
                if record.parent != self._parent.key:
                    return KeyConflict(f"{key!r} is another operation's key. Rename the step.")
                if record.state is State.RUNNING and record.claim != claimant.token:
                    return self._given_up()
                if record.state is not State.PENDING:
                    return record
                if reason := endings.unsafe_to_repeat(record, stored_policy(record.policy), policy):
                    transitions.move(self._database, record, endings.unknown(policy, reason))
                    continue
            revision = record.revision if record else 0
            claimed = transitions.claim_step(
                self._database, key, self._parent.key, revision, claimant
            )
            if claimed:
                return claimed
            parent = operations.read(self._database, self._parent.key)
            if not (parent and parent.state is State.RUNNING and parent.claim == claimant.token):
                return self._given_up()

    def _given_up(self) -> GivenUp:
        parent = self._parent
        self._refusal = GivenUp(f"Attempt {parent.attempt} of {parent.key!r} was given up.")
        return self._refusal

    def _options(self, key: str, function: Body, given: Mapping[str, Any]) -> Options:
        if unknown := sorted(given.keys() - _STEP_OPTIONS):
            raise SetupError(
                f"step() has no option {unknown[0]!r}. It has: {', '.join(_STEP_OPTIONS)}."
            )
        if not callable(function) or yields(function):
            raise SetupError(f"The step {key!r} needs a function of the step, with no `yield`.")
        if given.get("effect") == Effect.STEPS:
            raise SetupError(f"The step {key!r} cannot have steps of its own.")
        return Options(f"The step {key!r}", given)


def _taking_the_step(reconcile: Callable[..., Any] | None) -> Body:
    """A step has no arguments, so its `reconcile` takes the step, or nothing."""
    if reconcile is None:
        return lambda _: None
    if not signature_of(reconcile).parameters:
        return lambda _: reconcile()
    return reconcile
