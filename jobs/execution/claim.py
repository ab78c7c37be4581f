"""From a delivery to a claim, or to the answer that it gets without one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...models import events, operations, outbox, transitions
from ...models.operations import Record
from ...models.states import State
from ...models.transitions import Claimant, Move, NewOperation
from ..base.text import describe
from ..definitions.policy import stored_policy
from ..errors import InvalidCall, OnceproofError
from ..liveness.heartbeats import Hold
from ..operations import apply, approval, endings
from ..operations.admission import Admission, admit
from ..operations.delivery import Answer, Delivery, Mode, Verb
from ..operations.replies import Replies
from ..operations.withdrawal import withdraw
from . import reconcile
from .attempt import Attempts, Claim

_SOON = 0.25


class Gate:
    """Every method is safe to repeat after an outage: a delivery recognises its own claim."""

    def __init__(self, attempts: Attempts, replies: Replies, ttl: float) -> None:
        self._attempts = attempts
        self._database = attempts.database
        self._replies = replies
        self._ttl = ttl

    def enter(self, delivery: Delivery, claimant: Claimant, hold: Hold) -> Claim | Answer:
        if delivery.key in hold.keys and self._claim_at_once(delivery, claimant):
            return Claim(delivery.key, claimant.token, delivery.definition.policy)
        while (entry := self._look(delivery, claimant, hold)) is None:
            pass
        return entry

    def answer(self, delivery: Delivery, record: Record) -> Answer:
        """For an operation that has concluded."""
        in_outbox = delivery.is_recorded or record.task_id == delivery.task_id
        if delivery.withdrawn and record.state in (State.CANCELLED, State.EXPIRED):
            return Answer(Verb.REVOKE, record=record, in_outbox=in_outbox)
        if record.state is State.SUCCEEDED:
            value = self._replies.value_of(record)
            return Answer(Verb.RETURN, value, record=record, in_outbox=in_outbox)
        error = self._replies.error_for(record)
        return Answer(Verb.RAISE, error=error, record=record, in_outbox=in_outbox)

    def _claim_at_once(self, delivery: Delivery, claimant: Claimant) -> bool:
        """The usual case, in one statement: a first attempt that nothing holds back."""
        if delivery.definition.is_gated or delivery.withdrawn:
            return False
        if not delivery.is_recorded:
            return transitions.record_and_claim(self._database, _as_new(delivery), claimant)
        return misfit(delivery) is None and transitions.claim_first(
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
                return self._replay(delivery, record, hold)
            case Admission.DROP:
                return Answer(Verb.REVOKE, in_outbox=delivery.is_recorded)
            case Admission.PARK:
                parked = outbox.park_duplicate(self._database, record.key, delivery.message())
                return Answer(Verb.PARK, record=record) if parked else None
            case Admission.WITHDRAW:
                assert delivery.withdrawn is not None
                withdraw(self._database, record.key, delivery.withdrawn, "celery", in_hand=True)
                return None
            case Admission.WAIT:
                return Answer(Verb.PARK, record=record)
            case Admission.RECONCILE | Admission.CLAIM if delivery.key not in hold.keys:
                return self._wait_for_lease(delivery, record, hold)
            case Admission.RECONCILE:
                return self._reconcile(delivery, record)
            case _:
                return self._claim(delivery, record, claimant)

    def _record(self, delivery: Delivery, hold: Hold) -> Answer | None:
        if delivery.is_recorded:
            # Its key was dropped, or the message was meant for another installation.
            gone = InvalidCall(f"{delivery.key!r} came from an outbox, but is not recorded here.")
            return Answer(Verb.RAISE, error=gone, in_outbox=True)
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
            return Answer(Verb.RAISE, error=error, in_outbox=True)
        if ours == record.fingerprint:
            return None
        conflict = self._replies.conflict(record, definition.name, definition, call)
        return Answer(Verb.RAISE, error=conflict, in_outbox=delivery.is_recorded)

    def _waits_for_its_copy(self, delivery: Delivery, record: Record, hold: Hold) -> bool:
        """Whoever has the lease may be sending the followers of this very message."""
        return (
            delivery.is_followed
            and record.task_id == delivery.task_id
            and not (delivery.key in hold.keys or hold.refusal)
            and outbox.postpone_answer(self._database, record, min(self._ttl / 4, _SOON))
        )

    def _replay(self, delivery: Delivery, record: Record, hold: Hold) -> Answer:
        if self._waits_for_its_copy(delivery, record, hold):
            outcome = self.answer(delivery, record)
            return Answer(Verb.PARK, outcome.value, outcome.error, record=record, gives_way=True)
        answer = self.answer(delivery, record)
        if not (delivery.is_recorded and record.task_id == delivery.task_id):
            answer.is_replay = True
            data = {"task": record.task, "task_id": delivery.task_id, "state": record.state}
            events.append(self._database, "operation.replayed", record.key, data)
        elif record.has_waiters or record.concurrency_key is not None:
            apply.wake_waiters(self._database, record)  # in case its attempt died before it could
        if delivery.mode is Mode.WORKER and record.task_id == delivery.task_id:
            answer.was_given = not outbox.is_owed(self._database, record.key, record.task_id)
        return answer

    def _wait_for_lease(self, delivery: Delivery, record: Record, hold: Hold) -> Answer:
        if delivery.mode is Mode.WORKER:
            outbox.postpone(
                self._database, record, min(self._ttl / 4, 2.0 if hold.refusal else _SOON)
            )
        elif hold.refusal:
            return Answer(Verb.RAISE, error=hold.refusal)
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
            )
        elif record.cancel_requested:
            if moved := transitions.ask_again(self._database, record, None, in_hand=True):
                apply.wake_waiters(self._database, moved)
        else:
            apply.move(self._database, record, Move(State.PENDING, 0.0, data={"by": "reconcile"}))
        return None

    def _claim(
        self, delivery: Delivery, record: Record, claimant: Claimant
    ) -> Claim | Answer | None:
        policy = delivery.definition.policy
        unbound = record.fingerprint is None and self._identify_stored(delivery, record)
        if isinstance(error := unbound or misfit(delivery), Exception):
            stop = endings.stopped(record.in_doubt, stored_policy(record.policy), describe(error))
            moved = apply.move(self._database, record, stop, in_hand=True)
            if moved and moved.state is State.FAILED:
                return replace(self.answer(delivery, moved), error=error)
            return None
        if reason := endings.unsafe_to_repeat(record, stored_policy(record.policy), policy):
            apply.move(self._database, record, endings.unknown(policy, reason), in_hand=True)
            return None
        if policy.review and not approval.is_approved(self._database, record.key):
            arguments = delivery.definition.bind(*self._arguments(delivery, record))
            if approval.open_review(self._database, record, arguments, policy.review_timeout):
                return None
            return self._wait_for_review_slot(record)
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
                outbox.wake_for_seats(self._database, [claimed.concurrency_key], limit)
            return self._claimed(delivery, claimed)
        if record.concurrency_key is None or not outbox.wait_for_seat(
            self._database, record, limit
        ):
            return None
        # Whoever held the seat may have left it just before this was parked.
        outbox.wake_for_seats(self._database, [record.concurrency_key])
        return Answer(Verb.PARK, record=record)

    def _wait_for_review_slot(self, record: Record) -> Answer:
        """A todo with the same key has a review open, or the operation has just changed."""
        outbox.postpone(self._database, record, self._ttl)
        return Answer(Verb.PARK, record=record)

    def _claimed(self, delivery: Delivery, record: Record) -> Claim:
        delivery.args, delivery.kwargs = self._arguments(delivery, record)
        return Claim.of(record, delivery.definition.policy)

    def _arguments(
        self, delivery: Delivery, record: Record
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """What was approved is what runs, even in parameters that the fingerprint ignores."""
        stored = None
        if delivery.definition.policy.review:
            stored = self._attempts.receipts.arguments(record.arguments_type, record.arguments)
        return stored or (delivery.args, delivery.kwargs)


def misfit(delivery: Delivery) -> InvalidCall | None:
    """A deploy may have changed the task's parameters since the call was recorded."""
    try:
        delivery.definition.bind(delivery.args, delivery.kwargs)
    except InvalidCall as error:
        return error
    return None


def _as_new(delivery: Delivery) -> NewOperation:
    assert delivery.identity is not None
    return NewOperation(*delivery.identity, delivery.message())
