"""A duplicate of an operation that replaced itself gets the outcome of the replacement."""

from ...models import outbox_writes
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ..operations import outcomes
from ..operations.outcomes import Outcome
from ..operations.replies import Replies
from .delivery import Answer, Delivery, Mode, Verb

# A replacement can be any canvas, and a plain task can be lost without a word.
_LONGEST_WAIT = 24 * 3600.0
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 900.0


def answer(database: Executor, replies: Replies, delivery: Delivery, record: Record) -> Answer:
    outcome = outcomes.of_replacement(database, replies, record) or unless_stale(
        delivery.stored_outcome(record.task_id), record
    )
    if outcome:
        verb = Verb.RAISE if outcome.error else Verb.RETURN
        return Answer(verb, outcome.value, outcome.error, record, delivery.debt)
    # A caller in place may be the very worker that the replacement waits for.
    if delivery.mode is not Mode.WORKER or _age(record) > _LONGEST_WAIT:
        return Answer(Verb.RAISE, None, replies.error_for(record), record, delivery.debt)
    pause = pause_for(record)
    if delivery.is_recorded:
        outbox_writes.postpone(database, record, pause, delivery.task_id)
    else:
        outbox_writes.add(database, delivery.message(), key=record.key, delay=pause)
    return Answer(Verb.PARK, record=record)


def unless_stale(stored: Outcome | None, record: Record) -> Outcome | None:
    may_be_an_earlier_attempts = stored and stored.error and record.attempt > 1
    return None if may_be_an_earlier_attempts else stored


def pause_for(record: Record) -> float:
    """Until the next look for the outcome of its replacement."""
    return min(max(_age(record) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def _age(record: Record) -> float:
    return (record.now - record.updated_at).total_seconds()
