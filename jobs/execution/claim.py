"""From a delivery to a claim, or to the answer that it gets without one."""

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from ...config.per_process import PerProcess
from ...models import moves, operations, outbox_writes, transitions
from ...models.operations import Record
from ...models.postgres.connections import Interrupted
from ...models.states import State
from ...models.transitions import Claimant, NewOperation
from ..base.persistence import pause
from ..base.text import describe
from ..definitions.policy import stored_policy
from ..errors import InvalidCall, OnceproofError, Unavailable
from ..liveness.heartbeats import Hold
from ..operations import apply, approval, endings
from ..operations.replies import Replies
from ..operations.withdrawal import withdraw
from . import reconcile
from .admission import Admission, admit
from .answer import Answers
from .attempt import Attempts
from .delivery import Answer, Debt, Delivery, Mode, Verb
from .receipt import Claim

T = TypeVar("T")

_WAIT_FOR_POSTGRES = 5.0


class Claims:
    """Every look is safe to repeat after an outage: a delivery recognises its own claim."""

    def __init__(self, attempts: Attempts, answers: Answers, replies: Replies, ttl: float) -> None:
        self.ttl = ttl
        self._attempts = attempts
        self._database = attempts.database
        self._answers = answers
        self._replies = replies
        self._worker = PerProcess(lambda: f"{socket.gethostname()}:{os.getpid()}")

    def make(self, delivery: Delivery, hold: Hold) -> Claim | Answer:
        claimant = self.claimant(delivery)
        ask = _Patience(delivery.mode)
        asked_at = time.monotonic()
        entry: Claim | Answer | None = None
        if delivery.key in hold.keys and ask(partial(self._claim_at_once, delivery, claimant)):
            entry = Claim(delivery.key, claimant.token, delivery.definition.policy)
        is_confirmed = False
        while True:
            is_slow = time.monotonic() - asked_at > self.ttl / 2
            if isinstance(entry, Claim) and is_slow and not is_confirmed:
                is_confirmed = True  # frozen or cut off for so long, it may have been given up
            elif entry is not None:
                return entry
            entry = ask(partial(self._look, delivery, claimant, hold))

    def make_together(self, members: Sequence[Delivery], hold: Hold) -> dict[str, Claim]:
        """One statement, for those members of a pack that nothing holds back."""
        free = {m.key: m.task_id for m in members if m.key in hold.keys and _misfit(m) is None}
        definition = members[0].definition
        if not free or definition.is_gated:
            return {}
        claimant = self.claimant(members[0])
        claim = partial(transitions.claim_first_of_many, self._database, free, claimant)
        claimed = _Patience(Mode.WORKER)(claim)
        return {key: Claim(key, claimant.token, definition.policy) for key in claimed}

    def claimant(self, delivery: Delivery) -> Claimant:
        policy = delivery.definition.policy
        return Claimant(delivery.token, policy.text, self.ttl, self._worker.get())

    def _claim_at_once(self, delivery: Delivery, claimant: Claimant) -> bool:
        """The usual case, in one statement: a first attempt that nothing holds back."""
        if delivery.definition.is_gated or delivery.withdrawn:
            return False
        if not delivery.is_recorded:
            return transitions.record_and_claim(self._database, _as_new(delivery), claimant)
        return _misfit(delivery) is None and transitions.claim_first(
            self._database, delivery.key, delivery.task_id, claimant
        )

    def _look(self, delivery: Delivery, claimant: Claimant, hold: Hold) -> Claim | Answer | None:
        """None means that the operation has changed, and must be looked at again."""
        record = operations.read(self._database, delivery.key)
        if record is None:
            return self._record(delivery, hold)
        if record.fingerprint is None and record.task == delivery.definition.name:
            record = self._bind(delivery, record)
        if refusal := self._refusal(delivery, record):
            return refusal
        match admit(record, delivery.task_id, claimant.token, delivery.mode, delivery.withdrawn):
            case Admission.GO_ON:
                return self._claimed(delivery, record)
            case Admission.ANSWER:
                return self._answers.replay(delivery, record, hold)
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
            case Admission.RECONCILE | Admission.CLAIM if delivery.key not in hold.keys:
                return self._answers.without_lease(delivery, record, hold)
            case Admission.RECONCILE:
                return self._reconcile(delivery, record)
            case _:
                return self._claim(delivery, record, claimant)

    def _record(self, delivery: Delivery, hold: Hold) -> Answer | None:
        if delivery.is_recorded:
            # Its key was dropped, or the message was meant for another installation.
            gone = InvalidCall(f"{delivery.key!r} came from an outbox, but is not recorded here.")
            return Answer(Verb.RAISE, error=gone, debt=Debt.OWED)
        if hold.refusal and delivery.mode is not Mode.WORKER:
            return Answer(Verb.RAISE, error=hold.refusal)
        transitions.record(self._database, _as_new(delivery), in_hand=True)
        return None

    def _bind(self, delivery: Delivery, record: Record) -> Record:
        """Works out what a sender without the task's code could not. A bad call stays unbound."""
        identity = self._identify_stored(delivery, record)
        if isinstance(identity, Exception):
            return record
        transitions.bind(self._database, record.key, *identity)
        return record._replace(fingerprint=identity[0], concurrency_key=identity[1])

    def _identify_stored(
        self, delivery: Delivery, record: Record
    ) -> tuple[str, str | None] | Exception:
        stored = self._attempts.receipts.arguments(record.arguments_type, record.arguments)
        if stored is None:
            return InvalidCall(f"The arguments of {record.key!r} cannot be read.")
        try:
            return delivery.definition.identify(*stored, record.key, record.task_id)[1:]
        except OnceproofError as error:
            return error

    def _refusal(self, delivery: Delivery, record: Record) -> Answer | None:
        definition = delivery.definition
        if delivery.is_recorded and record.task_id == delivery.task_id:
            return None
        call = delivery.args, delivery.kwargs
        try:
            ours = (
                delivery.identity.fingerprint
                if delivery.identity
                else definition.fingerprint_of(*call)
            )
        except InvalidCall as error:
            return Answer(Verb.RAISE, error=error, debt=Debt.OWED)
        if ours == record.fingerprint:
            return None
        conflict = self._replies.conflict(record, definition.name, definition, call)
        return Answer(Verb.RAISE, error=conflict, debt=delivery.debt)

    def _reconcile(self, delivery: Delivery, record: Record) -> Answer | None:
        definition = delivery.definition
        if not apply.has_steps(record):
            args, kwargs = self._arguments(delivery, record)
            reconcile.ask(
                self._attempts,
                record,
                definition.policy,
                lambda _: definition.reconcile(args, kwargs),
            )
        elif record.cancel_requested:
            if moved := transitions.ask_again(self._database, record, None, in_hand=True):
                apply.wake_waiters(self._database, moved)
        else:
            apply.move(self._database, record, moves.resume().noting(by="reconcile"))
        return None

    def _claim(
        self, delivery: Delivery, record: Record, claimant: Claimant
    ) -> Claim | Answer | None:
        policy = delivery.definition.policy
        unbound = record.fingerprint is None and self._identify_stored(delivery, record)
        if isinstance(error := unbound or _misfit(delivery), Exception):
            stop = endings.stopped(record.in_doubt, stored_policy(record.policy), describe(error))
            moved = apply.move(self._database, record, stop, in_hand=True)
            if moved and moved.state is State.FAILED:
                return self._answers.concluded(delivery, moved)._replace(error=error)
            return None
        if reason := endings.unsafe_to_repeat(record, stored_policy(record.policy), policy):
            apply.move(self._database, record, endings.unknown(policy, reason), in_hand=True)
            return None
        if policy.review and not approval.is_approved(self._database, record.key):
            arguments = delivery.definition.bind(*self._arguments(delivery, record))
            if approval.open_review(self._database, record, arguments, policy.review_timeout):
                return None
            return self._wait_for_other_review(record)
        limit = policy.concurrency_limit
        claimed = transitions.claim(
            self._database,
            record,
            claimant,
            needs_approval=policy.review,
            concurrency_limit=limit,
            out_of_turn=delivery.mode is not Mode.WORKER,
        )
        if claimed:
            if claimed.concurrency_key is not None and limit > 1:
                outbox_writes.wake_for_seats(self._database, [claimed.concurrency_key], limit)
            return self._claimed(delivery, claimed)
        if record.concurrency_key is None or not outbox_writes.wait_for_seat(
            self._database, record, limit
        ):
            return None
        # Whoever held the seat may have left it just before this was parked.
        outbox_writes.wake_for_seats(self._database, [record.concurrency_key])
        return Answer(Verb.PARK, record=record)

    def _wait_for_other_review(self, record: Record) -> Answer:
        """A todo with the same key has a review open, or the operation has just changed."""
        outbox_writes.postpone(self._database, record, self.ttl)
        return Answer(Verb.PARK, record=record)

    def _claimed(self, delivery: Delivery, record: Record) -> Claim:
        claim = Claim.of(record, delivery.definition.policy)
        return claim._replace(arguments=self._arguments(delivery, record))

    def _arguments(
        self, delivery: Delivery, record: Record
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """What was approved is what runs, even in parameters that the fingerprint ignores."""
        stored = None
        if delivery.definition.policy.review:
            stored = self._attempts.receipts.arguments(record.arguments_type, record.arguments)
        return stored or (delivery.args, delivery.kwargs)


class _Patience:
    """Waits a little for Postgres, or for as long as it takes once a claim may have been made."""

    def __init__(self, mode: Mode) -> None:
        self._give_up_at = time.monotonic() + (_WAIT_FOR_POSTGRES if mode is Mode.WORKER else 0.0)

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


def _misfit(delivery: Delivery) -> InvalidCall | None:
    """A deploy may have changed the task's parameters since the call was recorded."""
    try:
        delivery.definition.bind(delivery.args, delivery.kwargs)
    except InvalidCall as error:
        return error
    return None


def _as_new(delivery: Delivery) -> NewOperation:
    assert delivery.identity is not None
    return NewOperation(*delivery.identity, delivery.message())
