"""From a delivery to a claim, or to the answer that it gets without one."""

import logging
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ...config.per_process import PerProcess
from ...models import callers, moves, operations, outbox_writes, transitions
from ...models.flow import debounced
from ...models.flow.restores import Witness
from ...models.operations import Record
from ...models.postgres.connections import Interrupted
from ...models.states import State
from ...models.transitions import Claimant, NewOperation
from ..base.persistence import pause
from ..base.text import describe
from ..definitions.keys import LOWEST_FIRST_GENERATION
from ..definitions.policy import Effect, stored_policy
from ..definitions.task import Definition, Identity
from ..errors import InvalidCall, KeyConflict, OnceproofError, Unavailable
from ..flow import debounce
from ..liveness.heartbeats import Hold
from ..liveness.witnesses import Witnesses, refuse_while_restoring
from ..operations import apply, endings, matching
from ..operations.replies import Replies
from ..operations.withdrawal import withdraw
from . import reconcile
from .admission import Admission, admit
from .answer import Answers
from .attempt import Attempts
from .checks import Checks, Verdict
from .delivery import Answer, Debt, Delivery, Mode, Verb
from .fit import digests_here, misfit_of
from .receipt import Claim

T = TypeVar("T")

logger = logging.getLogger("onceproof")

_WAIT_FOR_POSTGRES = 5.0


class Redirected(Exception):
    """Its operation has another key: the first call's spelling, or that of a debounced run."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery


class Early(NamedTuple):
    """A claim that was asked for before its delivery came to the guard."""

    claim: Claim | None  # None if it was refused, or its answer was lost
    asked_at: float


class Claims:
    """Every look is safe to repeat after an outage: a delivery recognises its own claim."""

    def __init__(
        self,
        attempts: Attempts,
        answers: Answers,
        replies: Replies,
        ttl: float,
        generation: Callable[[], int],
        witnesses: PerProcess[Witnesses],
    ) -> None:
        self.witnesses = witnesses
        self.ttl = ttl
        self._attempts = attempts
        self._database = attempts.database
        self._answers = answers
        self._replies = replies
        self._generation = generation
        self._worker = PerProcess(lambda: f"{socket.gethostname()}:{os.getpid()}")

    def make(self, delivery: Delivery, hold: Hold, early: Early | None = None) -> Claim | Answer:
        claimant = self.claimant(delivery.definition, hold.token)
        ask = _Patience(delivery.mode, may_have_claimed=early is not None)
        asked_at = early.asked_at if early else time.monotonic()
        entry: Claim | Answer | None = early.claim if early else None
        if entry is None and delivery.key in hold.keys:
            entry = ask(partial(self._claim_at_once, delivery, claimant))
        is_confirmed = False
        while True:
            is_slow = time.monotonic() - asked_at > self.ttl / 2
            if isinstance(entry, Claim) and is_slow and not is_confirmed:
                is_confirmed = True  # frozen or cut off for so long, it may have been given up
            elif entry is not None:
                return entry
            entry = ask(partial(self._look, delivery, claimant, hold))

    def claimant(self, definition: Definition, token: str) -> Claimant:
        return Claimant(token, definition.policy.text, self.ttl, self._worker.get())

    def _claim_at_once(self, delivery: Delivery, claimant: Claimant) -> Claim | None:
        """The usual case, in one statement: an attempt that nothing holds back."""
        definition, key = delivery.definition, delivery.key
        if definition.is_gated or delivery.withdrawn:
            return None
        policy = definition.policy
        if identity := delivery.identity:
            if identity.other_spellings:
                return None
            new, generation = _as_new(delivery), self._generation()
            is_claimed = transitions.record_and_claim(self._database, new, generation, claimant)
            return Claim(key, claimant.token, policy, 1, 0, generation) if is_claimed else None
        if misfit_of(delivery.definition, delivery.args, delivery.kwargs):
            return None
        witnesses = None if definition.may_repeat else self.witnesses.get()
        claimed = transitions.claim_at_once(
            self._database,
            definition.name,
            key,
            delivery.task_id,
            claimant,
            digests_here(definition, delivery.args, delivery.kwargs),
            witnesses.latest if witnesses else None,
            policy.effect is Effect.STEPS,
        )
        if claimed is None:
            return None
        attempt, retries, generation, at = claimed
        if witnesses:
            witnesses.latest = Witness(key, attempt, at)
        return Claim(key, claimant.token, policy, attempt, retries, generation)

    def _look(self, delivery: Delivery, claimant: Claimant, hold: Hold) -> Claim | Answer | None:
        """None means that the operation has changed, and must be looked at again."""
        if delivery.definition.debounce and (refusal := self._debounce(delivery)):
            return refusal
        record = self._find(delivery)
        if record is None:
            return self._record(delivery, hold)
        if not record.is_bound and delivery.definition.answers_to(record.task):
            record = self._bind(delivery, record)
        if refusal := self._refusal(delivery, record):
            return refusal
        match admit(record, delivery.task_id, claimant.token, delivery.mode, delivery.withdrawn):
            case Admission.GO_ON:
                return self._claimed(delivery, record)
            case Admission.ANSWER:
                return self._answers.replay(delivery, record)
            case Admission.DROP:
                return Answer(Verb.REVOKE, debt=delivery.debt)
            case Admission.PARK:
                parked = outbox_writes.park_duplicate(
                    self._database, record.key, delivery.message()
                )
                return Answer(Verb.PARK, record=record) if parked else None
            case Admission.WITHDRAW:
                assert delivery.withdrawn is not None
                withdraw(self._database, record.key, delivery.withdrawn, "celery", in_hand=True)
                return None
            case Admission.WAIT:
                return Answer(Verb.PARK, record=record)
            case _:
                return self._begin(delivery, record, claimant, hold)

    def _find(self, delivery: Delivery) -> Record | None:
        if (identity := delivery.identity) is None:
            # A standby that lags would say that there is none, but it refuses to lock.
            return operations.read(self._database, delivery.key) or operations.read(
                self._database, delivery.key, lock=True
            )
        others = identity.other_spellings
        record = operations.find(self._database, delivery.key, identity.plain_key, others)
        if record and record.key != delivery.key:
            raise Redirected(replace(delivery, key=record.key))
        return record

    def _debounce(self, delivery: Delivery) -> Answer | None:
        """Merges a call that its sender has not, and then raises `Redirected`."""
        identity = delivery.identity or self._identify_unbound(delivery)
        if identity is None:
            return None
        new = NewOperation(*identity, delivery.message())
        try:
            with self._database.atomic() as transaction:
                if delivery.is_recorded:
                    debounced.take_back(transaction, delivery.key, delivery.task_id)
                key, _ = debounce.take_awaited_call(
                    transaction, new, delivery.definition, self._generation()
                )
        except KeyConflict as conflict:
            return None if delivery.is_recorded else Answer(Verb.RAISE, error=conflict)
        raise Redirected(replace(delivery, key=key, identity=None))

    def _identify_unbound(self, delivery: Delivery) -> Identity | None:
        """A sender without the task's code records the subject as if it were the operation."""
        record = self._find(delivery)
        if record is None or (not record.is_bound and record.is_due):
            with suppress(InvalidCall, KeyConflict):  # it then ends as any bad call does
                call = delivery.args, delivery.kwargs
                return delivery.definition.identify(*call, delivery.key, delivery.task_id)
        return None

    def _begin(
        self, delivery: Delivery, record: Record, claimant: Claimant, hold: Hold
    ) -> Claim | Answer | None:
        if record.is_bound and (
            misfit := misfit_of(delivery.definition, delivery.args, delivery.kwargs)
        ):
            return self._wait_for_a_worker_that_fits(delivery, record, misfit)
        if delivery.key not in hold.keys:
            return self._answers.without_lease(delivery, record, hold)
        if record.state is State.OUTCOME_UNKNOWN:
            return self._reconcile(delivery, record)
        return self._claim(delivery, record, claimant)

    def _record(self, delivery: Delivery, hold: Hold) -> Answer | None:
        if delivery.is_recorded:
            refuse_while_restoring(self._database)
            # Its key was dropped, or the message was meant for another installation.
            gone = InvalidCall(f"{delivery.key!r} came from an outbox, but is not recorded here.")
            return Answer(Verb.RAISE, error=gone, debt=Debt.OWED)
        if hold.refusal and delivery.mode is not Mode.WORKER:
            return Answer(Verb.RAISE, error=hold.refusal)
        transitions.record(self._database, _as_new(delivery), self._generation(), in_hand=True)
        return None

    def _bind(self, delivery: Delivery, record: Record) -> Record:
        """Works out what a sender without the task's code could not. A bad call stays unbound."""
        identity = self._identify_stored(delivery, record)
        if isinstance(identity, Exception):
            return record
        is_new = record.generation >= LOWEST_FIRST_GENERATION and record.attempt == 0
        transitions.bind(
            self._database,
            record.key,
            digests=identity.digests,
            plain_key=identity.plain_key,
            concurrency_key=identity.concurrency_key,
            generation=self._generation() if is_new else None,
        )
        return operations.read(self._database, record.key) or record

    def _identify_stored(self, delivery: Delivery, record: Record) -> Identity | Exception:
        stored = self._attempts.receipts.arguments(record.arguments_type, record.arguments)
        if stored is None:
            return InvalidCall(f"The arguments of {record.key!r} cannot be read.")
        try:
            identity = delivery.definition.identify(*stored, record.key, record.task_id)
        except OnceproofError as error:
            return error
        if identity.plain_key and (
            first := operations.first_of_others(
                self._database, record.key, identity.plain_key, identity.other_spellings
            )
        ):
            return KeyConflict(f"{record.key!r} is another spelling of {first!r}, which is in use.")
        return identity

    def _refusal(self, delivery: Delivery, record: Record) -> Answer | None:
        definition, identity = delivery.definition, delivery.identity
        is_merged = definition.debounce and definition.answers_to(record.task)
        if delivery.is_recorded and (record.task_id == delivery.task_id or is_merged):
            return None
        names = None
        if matching.is_same_task(record, definition.name, definition):
            call, made = (delivery.args, delivery.kwargs), identity and identity.digests
            try:
                names = matching.differences(
                    record, definition, call, made, self._attempts.receipts
                )
            except InvalidCall as error:
                if callers.is_equal(self._database, record.key, delivery.task_id):
                    return None  # its sender has another version of the task
                if delivery.is_recorded and self._is_for_another_version(delivery, record):
                    return self._wait_for_a_worker_that_fits(delivery, record, error)
                return Answer(Verb.RAISE, error=error, debt=Debt.OWED)
            if names == []:
                return None
        conflict = self._replies.conflict(
            record, definition.name, definition, names, (delivery.args, delivery.kwargs)
        )
        return Answer(Verb.RAISE, error=conflict, debt=delivery.debt)

    def _is_for_another_version(self, delivery: Delivery, record: Record) -> bool:
        """Whether the first call, which some version of the task took, does not fit here either."""
        first = self._attempts.receipts.arguments(record.arguments_type, record.arguments)
        if first is None or not record.is_bound:
            return False
        return misfit_of(delivery.definition, *first) is not None

    def _wait_for_a_worker_that_fits(
        self, delivery: Delivery, record: Record, misfit: InvalidCall
    ) -> Answer:
        """Some version of the task took this call, so a deploy is under way or was undone."""
        logger.error("%r waits for a worker that fits it. %s", record.key, describe(misfit))
        outbox_writes.turn_away(
            self._database, record.key, delivery.task_id, describe(misfit), self.ttl
        )
        return Answer(Verb.PARK, record=record)

    def _reconcile(self, delivery: Delivery, record: Record) -> Answer | None:
        definition = delivery.definition
        if not apply.has_steps(record):
            args, kwargs = self._arguments(delivery, record)
            reconcile.ask(
                self._attempts,
                record,
                definition.policy,
                lambda _: definition.reconcile(args, kwargs),
                delivery.headers,
            )
        else:
            apply.move(self._database, record, moves.resume().noting(by="reconcile"))
        return None

    def _claim(
        self, delivery: Delivery, record: Record, claimant: Claimant
    ) -> Claim | Answer | None:
        policy = delivery.definition.policy
        if not record.is_bound:
            error = self._identify_stored(delivery, record)
            if not isinstance(error, Exception):  # what stood in its way has gone
                return None
            stop = endings.stopped(record.in_doubt, stored_policy(record.policy), describe(error))
            moved = apply.move(self._database, record, stop, in_hand=True)
            if moved and moved.state is State.FAILED:
                return self._answers.concluded(delivery, moved)._replace(error=error)
            return None
        if reason := endings.unsafe_to_repeat(record, stored_policy(record.policy), policy):
            apply.move(self._database, record, endings.unknown(policy, reason), in_hand=True)
            return None
        try:
            call = self._arguments(delivery, record)
            digests = matching.digests_as_run(record, delivery.definition, call)
            checks = Checks(self._database, self.witnesses.get(), self.ttl, delivery, record, call)
        except InvalidCall as misfit:
            return self._wait_for_a_worker_that_fits(delivery, record, misfit)
        if (verdict := checks.run()) is not Verdict.GO:
            return Answer(Verb.PARK, record=record) if verdict is Verdict.WAIT else None
        limit = policy.concurrency_limit
        claimed = transitions.claim(
            self._database,
            record,
            claimant,
            needs_approval=policy.review,
            concurrency_limit=limit,
            out_of_turn=delivery.mode is not Mode.WORKER,
            digests=digests,
            witness=checks.witness,
            task=delivery.definition.name,
        )
        if claimed:
            if claimed.concurrency_key is not None and limit > 1:
                outbox_writes.wake_for_seats(self._database, [claimed.concurrency_key], limit)
            if not delivery.definition.may_repeat:
                self.witnesses.get().note(claimed)
            claim = self._claimed(delivery, claimed)
            return claim._replace(is_watched=checks.is_watched, turn=checks.turn)
        if record.concurrency_key is None or not outbox_writes.wait_for_seat(
            self._database, record, limit
        ):
            return None
        # Whoever held the seat may have left it just before this was parked.
        outbox_writes.wake_for_seats(self._database, [record.concurrency_key])
        return Answer(Verb.PARK, record=record)

    def _claimed(self, delivery: Delivery, record: Record) -> Claim:
        claim = Claim.of(record, delivery.definition.policy)
        return claim._replace(arguments=self._arguments(delivery, record))

    def _arguments(
        self, delivery: Delivery, record: Record
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """What was approved is what runs, even in `ignore_args`; and so is the latest call."""
        stored = None
        if delivery.definition.policy.review or delivery.definition.debounce:
            stored = self._attempts.receipts.arguments(record.arguments_type, record.arguments)
        call = stored or (delivery.args, delivery.kwargs)
        return matching.as_made(record, delivery.definition, call)


class _Patience:
    """Waits a little for Postgres, or for as long as it takes once a claim may have been made."""

    def __init__(self, mode: Mode, *, may_have_claimed: bool) -> None:
        wait = _WAIT_FOR_POSTGRES if mode is Mode.WORKER else 0.0
        self._give_up_at = float("inf") if may_have_claimed else time.monotonic() + wait

    def __call__(self, ask: Callable[[], T]) -> T:
        tries = 0
        while True:
            try:
                return ask()
            except Interrupted:
                self._give_up_at = float("inf")
            except Unavailable:
                if time.monotonic() >= self._give_up_at:
                    raise
            pause(tries := tries + 1)


def _as_new(delivery: Delivery) -> NewOperation:
    assert delivery.identity is not None
    return NewOperation(*delivery.identity, delivery.message())
