"""Lease, claim, effect, receipt: the path of every guarded call."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ...config.per_process import PerProcess
from ...models import operations, outbox, transitions
from ...models.postgres.connections import Interrupted
from ...models.states import FINAL_STATES, State
from ...models.transitions import Claimant
from ..base.persistence import lately, pause, persistently
from ..definitions.policy import Effect
from ..errors import KeyConflict, NotApplied, Unavailable
from ..liveness.heartbeats import Heartbeats, Hold
from ..liveness.leases import Leases
from ..operations import endings
from ..operations.delivery import Answer, Delivery, Mode, Verb
from ..operations.endings import Ending, Failure, RetryRequested
from ..operations.replies import Replies
from .attempt import Attempts, Body, Claim, Ended, Returned
from .claim import Gate, misfit
from .context import current_key, is_inside
from .steps import Steps

T = TypeVar("T")

_WAIT_FOR_POSTGRES = 5.0


def new_token() -> str:
    return secrets.token_hex(12)


class Guard:
    def __init__(self, attempts: Attempts, leases: Leases, replies: Replies) -> None:
        self.attempts = attempts
        self.heartbeats = PerProcess(lambda: Heartbeats(attempts.database, leases))
        self._database = attempts.database
        self._replies = replies
        self._ttl = leases.ttl
        self._gate = Gate(attempts, replies, leases.ttl)
        self._worker = PerProcess(lambda: f"{socket.gethostname()}:{os.getpid()}")

    def run(self, delivery: Delivery) -> Answer:
        """Raises `Unavailable` or `SetupError` only if nothing was run: deliver it again."""
        if delivery.mode is Mode.WORKER:
            return self._run_once(delivery)
        if is_inside(delivery.key):
            raise KeyConflict(f"{delivery.key!r} calls itself, and would wait for ever.")
        waits = 0
        while (answer := self._run_once(delivery)).verb in (Verb.PARK, Verb.RETRY):
            if answer.record and answer.record.state is State.AWAITING_REVIEW:
                return Answer(Verb.RAISE, error=self._replies.error_for(answer.record))
            if answer.verb is Verb.PARK:
                pause(min(waits := waits + 1, 3))
            delivery.token = new_token()
        if isinstance(answer.error, NotApplied) and answer.record and current_key():
            # It speaks for this body alone. The one around it may have applied its own effect.
            answer.error = self._replies.error_for(answer.record)
        return answer

    def run_pack(self, members: Sequence[Delivery]) -> list[Answer]:
        """Members of one task, with one token. Those that are free share a claim and a receipt."""
        heartbeats = self.heartbeats.get()
        hold = heartbeats.take([member.key for member in members], members[0].token)
        try:
            claimed = self._claim_together(members, hold)
            together = [member for member in members if member.key in claimed]
            answers = self._attempt_together(together, hold)
            return [answers.get(member.key) or self._enter(member, hold) for member in members]
        finally:
            heartbeats.let_go(hold)

    def acknowledge(self, delivery: Delivery, answer: Answer, *, at_once: bool) -> None:
        """Celery has stored the answer and sent what follows it: the message is no longer owed."""
        self.attempts.reached("stored", delivery.key)
        if not answer.in_outbox:
            return
        record = answer.record
        with suppress(Unavailable):  # it is answered once more
            if record and record.task_id == delivery.task_id and record.state not in FINAL_STATES:
                outbox.keep(self._database, record)
            elif at_once:
                outbox.clear(self._database, [(delivery.key, delivery.task_id)])
            else:
                self.heartbeats.get().clear_soon(delivery.key, delivery.task_id)

    def recorded_arguments(self, key: str) -> tuple[list[Any], dict[str, Any]] | None:
        record = persistently(partial(operations.read, self._database, key), key)
        return record and self.attempts.receipts.arguments(record.arguments_type, record.arguments)

    def _run_once(self, delivery: Delivery) -> Answer:
        heartbeats = self.heartbeats.get()
        hold = heartbeats.take([delivery.key], delivery.token)
        try:
            self.attempts.reached("leased", delivery.key)
            answer = self._enter(delivery, hold)
        except BaseException:
            heartbeats.let_go(hold)
            raise
        if delivery.is_followed and answer.in_outbox:
            # A copy of this message must not send the followers too. If Celery never comes back,
            # the lease lapses.
            heartbeats.stop_renewing(hold)
            answer.let_go = partial(heartbeats.let_go, hold)
        else:
            heartbeats.let_go(hold)
        return answer

    def _enter(self, delivery: Delivery, hold: Hold) -> Answer:
        enter = partial(self._gate.enter, delivery, self._claimant(delivery), hold)
        entry = lately(partial(self._patiently, enter, delivery.mode), self._ttl, _is_claim)
        return entry if isinstance(entry, Answer) else self._attempt(delivery, entry, hold)

    def _patiently(self, enter: Callable[[], T], mode: Mode) -> T:
        """Waits a little for Postgres, or for as long as it takes if a claim may have been made."""
        give_up_at = time.monotonic() + (_WAIT_FOR_POSTGRES if mode is Mode.WORKER else 0.0)
        tries = 0
        while True:
            try:
                return enter()
            except Interrupted:
                give_up_at = float("inf")
            except Unavailable:
                if time.monotonic() >= give_up_at:
                    raise
            pause(tries := tries + 1)

    def _claimant(self, delivery: Delivery) -> Claimant:
        return Claimant(
            delivery.token, delivery.definition.policy.text, self._ttl, self._worker.get()
        )

    def _attempt(self, delivery: Delivery, claim: Claim, hold: Hold) -> Answer:
        steps, body = None, _body(delivery, claim)
        if claim.policy.effect is Effect.STEPS:
            not_applied_on = delivery.definition.not_applied_on
            steps = Steps(
                self.attempts, self._replies, claim, self._claimant(delivery), not_applied_on
            )
            body = steps.watch(body)
        classify = partial(self._classify, delivery, steps)
        outcome = self.attempts.run(claim, body, classify, steps.run if steps else None)
        return self._answer(delivery, outcome, hold)

    def _classify(self, delivery: Delivery, steps: Steps | None, error: BaseException) -> Failure:
        if isinstance(error, RetryRequested) and error.message:
            persistently(
                partial(outbox.replace, self._database, delivery.key, error.message), delivery.key
            )
        if steps:
            failure = steps.classify(error)
        else:
            failure = endings.classify(error, delivery.definition.not_applied_on)
        if delivery.mode is Mode.DIRECT and failure.ending is Ending.NOT_APPLIED:
            return replace(failure, ending=Ending.REFUSED)
        return failure

    def _answer(self, delivery: Delivery, outcome: Returned | Ended, hold: Hold) -> Answer:
        if isinstance(outcome, Returned):
            hold.succeeded.add(delivery.key)
            return Answer(Verb.RETURN, outcome.value, in_outbox=True)
        record, error = outcome.record, outcome.failure.error if outcome.failure else None
        if record is None or not outcome.is_ours:
            return Answer(Verb.PARK, record=record)
        if not record.is_concluded:
            verb = Verb.RETRY if record.state is State.PENDING else Verb.PARK
            return Answer(verb, error=error, record=record)
        answer = self._gate.answer(delivery, record)
        if error and record.state is State.FAILED:
            answer.error = error
        elif answer.error:
            answer.error.__cause__ = error
        return answer

    def _claim_together(self, members: Sequence[Delivery], hold: Hold) -> set[str]:
        free = {m.key: m.task_id for m in members if m.key in hold.keys and misfit(m) is None}
        if not free or members[0].definition.is_gated:
            return set()
        claim = partial(
            transitions.claim_first_of_many, self._database, free, self._claimant(members[0])
        )
        return self._patiently(claim, Mode.WORKER)

    def _attempt_together(self, members: Sequence[Delivery], hold: Hold) -> dict[str, Answer]:
        answers: dict[str, Answer] = {}
        unwritten: dict[str, Returned] = {}
        claims = {m.key: Claim(m.key, m.token, m.definition.policy) for m in members}
        try:
            for member in self._while_held(members, hold):
                claim = claims[member.key]
                if claim.policy.effect is not Effect.IDEMPOTENT:  # these write their own receipts
                    answers[member.key] = self._attempt(member, claim, hold)
                    continue
                classify = partial(self._classify, member, None)
                outcome = self.attempts.call(claim, _body(member, claim), classify)
                if isinstance(outcome, Returned):
                    unwritten[member.key] = outcome
                else:
                    answers[member.key] = self._answer(
                        member, self.attempts.fail(claim, outcome), hold
                    )
        finally:
            outcomes = self.attempts.succeed_together(claims, unwritten)
        for member in members:
            if member.key in outcomes:
                answers[member.key] = self._answer(member, outcomes[member.key], hold)
        return answers

    def _while_held(self, members: Sequence[Delivery], hold: Hold) -> Iterator[Delivery]:
        """Leaves out members that were given up while this process was frozen or cut off."""
        held, seen_at = {member.key for member in members}, hold.since
        for member in members:
            if time.monotonic() - seen_at > self._ttl / 2:
                claimed = partial(operations.claimed_with, self._database, hold.token)
                held = {record.key for record in persistently(claimed, member.key)}
                seen_at = time.monotonic()
            if member.key in held:
                yield member


def _is_claim(entry: Claim | Answer) -> bool:
    return isinstance(entry, Claim)


def _body(delivery: Delivery, claim: Claim) -> Body:
    return lambda _: delivery.body(delivery.args, delivery.kwargs, claim.retries)
