"""A guarded task that is called directly or eagerly: its caller waits, in place of the outbox."""

from ...models.operations import Record
from ...models.states import State
from ..base.persistence import pause
from ..errors import KeyConflict, NotApplied
from .context import current_key, is_inside, refuse_to_wait_for_own_seat
from .delivery import Answer, Delivery, Mode, Verb
from .guard import Guard


def run_inline(guard: Guard, delivery: Delivery) -> Answer:
    if is_inside(delivery.key):
        raise KeyConflict(f"{delivery.key!r} calls itself, and would wait for ever.")
    if delivery.identity:
        refuse_to_wait_for_own_seat(delivery.key, delivery.identity.concurrency_key)
    waits = 0
    while (answer := guard.run(delivery)).verb in (Verb.PARK, Verb.RETRY):
        if answer.record and _waits_for_others(answer.record, delivery.mode):
            return Answer(Verb.RAISE, error=guard.replies.error_for(answer.record))
        if answer.verb is Verb.PARK:
            pause(min(waits := waits + 1, 3))
    if isinstance(answer.error, NotApplied) and answer.record and current_key():
        # It speaks for this body alone. The one around it may have applied its own effect.
        return answer._replace(error=guard.replies.error_for(answer.record))
    return answer


def _waits_for_others(record: Record, mode: Mode) -> bool:
    """An eager call skips every other wait, and its caller may be who is to send the signal."""
    is_suspended = record.state is State.PENDING and bool(record.waits_for) and not record.is_due
    return record.state is State.AWAITING_REVIEW or (mode is Mode.EAGER and is_suspended)
