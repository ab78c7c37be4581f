"""The path of every guarded call: lease, claim, run, receipt, answer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...config.per_process import PerProcess
from ...models import outbox_writes
from ...models.flow import gates
from ...models.states import FINAL_STATES
from ..base.persistence import persistently
from ..definitions.policy import Effect
from ..definitions.task import Definition
from ..errors import Unavailable
from ..flow import breaker
from ..liveness.heartbeats import Heartbeats, Hold
from ..liveness.leases import Leases, own_token
from ..liveness.witnesses import Witnesses
from ..operations import endings
from ..operations.endings import Ending, Failure, RetryRequested
from ..operations.replies import Replies
from .answer import Answers
from .attempt import Attempts, Work
from .claim import Claims, Redirected
from .delivery import Answer, Delivery, Mode
from .pack import Pack
from .receipt import Claim, Ended, Returned
from .workflows.options import Surroundings
from .workflows.workflow import Workflow


class Guard:
    def __init__(
        self,
        attempts: Attempts,
        leases: Leases,
        replies: Replies,
        generation: Callable[[], int],
        definition_of: Callable[[str], Definition | None],
    ) -> None:
        self.attempts = attempts
        witnesses = PerProcess(lambda: Witnesses(attempts.database, leases, definition_of))
        self.heartbeats = PerProcess(lambda: Heartbeats(attempts.database, leases, witnesses))
        self.answers = Answers(attempts.database, replies, leases.ttl)
        self.claims = Claims(attempts, self.answers, replies, leases.ttl, generation, witnesses)
        self.replies = replies
        self._database = attempts.database

    def run(self, delivery: Delivery, pack: Pack | None = None) -> Answer:
        """Raises `Unavailable` or `SetupError` only if nothing was run: deliver it again."""
        # 1. Lease, in Redis. It is renewed until it is let go.
        heartbeats = self.heartbeats.get()
        if pack is None:
            hold = heartbeats.take(delivery.key, own_token(delivery.token))
        else:
            hold = pack.hold(delivery.key)
        try:
            self.attempts.reached("leased", delivery.key)
            answer = self._run_leased(delivery, hold, pack)
        except Redirected as redirected:
            heartbeats.let_go(hold)
            return self.run(redirected.delivery)
        except BaseException:
            heartbeats.let_go(hold)
            raise
        if pack is None or delivery.key not in pack.trail:
            heartbeats.let_go(hold, has_succeeded=answer.is_plain_success)
        return answer

    def _run_leased(self, delivery: Delivery, hold: Hold, pack: Pack | None) -> Answer:
        # 2. Claim, in Postgres. A duplicate, or one that must wait, gets its answer instead.
        entry = pack.claim(delivery, hold) if pack else self.claims.make(delivery, hold)
        if isinstance(entry, Answer):
            return entry
        work = self._work(delivery, entry)
        with self.attempts.open(entry, work) as attempt:
            # 3. Run the body.
            result = attempt.run()
            # 4. Receipt, or another ending. It counts only while the claim is still this one.
            outcome = attempt.record(result)
        if entry.is_watched or not isinstance(outcome, Returned):
            self._tell_breaker(delivery, entry, work, outcome)
        # 5. Answer, for Celery to act out.
        return self.answers.after_attempt(delivery, outcome)

    def acknowledge(self, delivery: Delivery, answer: Answer, *, at_once: bool) -> None:
        """Celery has stored the answer and sent what follows it: the message is no longer owed."""
        self.attempts.reached("stored", delivery.key)
        if not answer.in_outbox:
            return
        record = answer.record
        key = record.key if record else delivery.key  # its first call may have spelled it otherwise
        may_change = record is not None and record.state not in FINAL_STATES
        with suppress(Unavailable):  # it is answered once more
            if record and may_change and record.task_id == delivery.task_id:
                outbox_writes.keep(self._database, record)
            elif record and may_change and delivery.is_followed:
                outbox_writes.keep_duplicate(self._database, record, delivery.task_id)
            elif at_once:
                outbox_writes.clear(self._database, [(key, delivery.task_id)])
            else:
                self.heartbeats.get().clear_soon(key, delivery.task_id)

    def _tell_breaker(
        self, delivery: Delivery, claim: Claim, work: Work, outcome: Returned | Ended
    ) -> None:
        """For a workflow, it is the steps that meet the provider."""
        failure = outcome.failure if isinstance(outcome, Ended) else None
        if isinstance(work.flow, Workflow):
            is_failure, is_answer = work.flow.has_doubted_a_step, work.flow.has_had_an_answer
        else:
            is_failure = failure is not None and breaker.counts(claim.policy, failure)
            is_answer = failure.ending is Ending.REFUSED if failure else True
        if is_failure:
            breaker.note_failure(self._database, delivery.definition.name, claim.policy)
        elif is_answer and claim.is_watched:
            breaker.note_answer(self._database, delivery.definition.name)

    def _work(self, delivery: Delivery, claim: Claim) -> Work:
        args, kwargs = claim.arguments or (delivery.args, delivery.kwargs)
        not_applied_on = delivery.definition.not_applied_on
        work = Work(
            lambda _: delivery.body(args, kwargs, claim.retries),
            lambda error: endings.classify(error, not_applied_on),
        )
        if claim.policy.effect is Effect.STEPS:
            rate_key = partial(delivery.definition.rate_key, args, kwargs)
            flow = Workflow(
                self.attempts,
                self.replies,
                claim,
                self.claims.claimant(delivery.definition, claim.token),
                not_applied_on,
                Surroundings(delivery.definition.name, rate_key, self.claims.witnesses.get()),
                is_eager=delivery.mode is Mode.EAGER,
            )
            work = Work(partial(flow.run, work.body), flow.classify, flow)
        return work._replace(
            classify=partial(self._classify, delivery, claim, work), delivery=delivery
        )

    def _classify(
        self, delivery: Delivery, claim: Claim, work: Work, error: BaseException
    ) -> Failure:
        if isinstance(error, RetryRequested) and error.message:
            store = partial(outbox_writes.replace, self._database, delivery.key, error.message)
            persistently(store, delivery.key)
        failure = work.classify(error)
        if failure.throttle:
            rate_key = delivery.definition.rate_key(
                *(claim.arguments or (delivery.args, delivery.kwargs))
            )
            with suppress(Unavailable):  # the next that is throttled closes the gate
                gates.throttle(self._database, gates.RATE + rate_key, failure.throttle)
        if delivery.mode is Mode.DIRECT and failure.ending is Ending.NOT_APPLIED:
            return replace(failure, ending=Ending.REFUSED)
        return failure
