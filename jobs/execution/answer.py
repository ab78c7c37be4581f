"""What a delivery is answered: after its own attempt, or from what an earlier one recorded."""

from ...models import events, outbox, outbox_writes
from ...models.operations import Record
from ...models.postgres.database import Database
from ...models.states import State
from ..base.codec import is_replaced
from ..liveness.heartbeats import Hold
from ..operations import apply
from ..operations.endings import Ending
from ..operations.replies import Replies, is_handed_on
from . import replaced
from .delivery import Answer, Debt, Delivery, Mode, Verb
from .receipt import Ended, Returned

_SOON = 0.25


class Answers:
    def __init__(self, database: Database, replies: Replies, ttl: float) -> None:
        self._database = database
        self._replies = replies
        self._ttl = ttl

    def after_attempt(self, delivery: Delivery, outcome: Returned | Ended) -> Answer:
        if isinstance(outcome, Returned):
            if _has_left_its_id(delivery, *outcome.receipt):
                return Answer(Verb.PARK, debt=Debt.OWED)
            return Answer(Verb.RETURN, outcome.value, debt=Debt.OWED)
        record, error = outcome.record, outcome.failure.error if outcome.failure else None
        if record is None or not outcome.is_ours:
            return Answer(Verb.PARK, record=record)
        if not record.is_concluded:
            is_retry = record.state is State.PENDING and record.undoing is None
            is_suspended = outcome.failure and outcome.failure.ending is Ending.SUSPENDED
            verb = Verb.RETRY if is_retry and not is_suspended else Verb.PARK
            return Answer(verb, error=error, record=record)
        answer = self.concluded(delivery, record)
        has_failed = record.state is State.ABORTED and not record.cancel_requested
        if error and (has_failed or record.state is State.FAILED):
            return answer._replace(error=error)
        if answer.error:
            answer.error.__cause__ = error
        return answer

    def concluded(self, delivery: Delivery, record: Record) -> Answer:
        is_first_caller = record.task_id == delivery.task_id
        debt = Debt.OWED if is_first_caller else delivery.debt
        if is_first_caller and _has_left_its_id(delivery, record.result_type, record.result):
            return Answer(Verb.PARK, record=record, debt=debt)
        if is_handed_on(record):
            return replaced.answer(self._database, self._replies, delivery, record)
        was_withdrawn = record.state in (State.CANCELLED, State.EXPIRED) or (
            record.state is State.ABORTED and record.cancel_requested
        )
        if delivery.withdrawn and was_withdrawn:
            return Answer(Verb.REVOKE, record=record, debt=debt)
        if self._replies.has_value(record):
            return Answer(Verb.RETURN, self._replies.value_of(record), record=record, debt=debt)
        return Answer(Verb.RAISE, error=self._replies.error_for(record), record=record, debt=debt)

    def replay(self, delivery: Delivery, record: Record) -> Answer:
        """For a delivery that finds its operation concluded."""
        is_first_caller = record.task_id == delivery.task_id
        answer = self.concluded(delivery, record)
        if answer.verb is Verb.PARK and not is_first_caller:
            return answer  # it waits for the replacement
        if not (delivery.is_recorded and is_first_caller):
            answer = answer._replace(is_replay=True)
            data = {"task": record.task, "task_id": delivery.task_id, "state": record.state}
            events.append(self._database, "operation.replayed", record.key, data)
        elif record.has_waiters or record.concurrency_key is not None:
            apply.wake_waiters(self._database, record)  # in case its attempt died before it could
        if (
            delivery.mode is Mode.WORKER
            and is_first_caller
            and not outbox.is_owed(self._database, record.key, record.task_id)
        ):
            return answer._replace(debt=Debt.PAID)
        return answer

    def without_lease(self, delivery: Delivery, record: Record, hold: Hold) -> Answer:
        if delivery.mode is Mode.WORKER:
            delay = min(self._ttl / 4, 2.0 if hold.refusal else _SOON)
            outbox_writes.postpone(self._database, record, delay)
        elif hold.refusal:
            return Answer(Verb.RAISE, error=hold.refusal)
        return Answer(Verb.PARK, record=record)


def _has_left_its_id(delivery: Delivery, content_type: str | None, text: str | None) -> bool:
    """For the first caller: its replacement has taken over its id, and all that follows it."""
    return delivery.mode is Mode.WORKER and is_replaced(content_type, text)
