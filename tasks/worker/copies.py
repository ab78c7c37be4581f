"""A copy of a message that has had its answer ends as Celery's `Ignore`, which nothing sees."""

import logging
from contextlib import suppress

from celery import states

from ...jobs.base.redacted_errors import redacted_error
from ...jobs.base.text import describe
from ...jobs.errors import OnceproofError
from ...jobs.execution.delivery import Answer, Debt, Delivery, Verb
from ...jobs.execution.guard import Guard
from ...models import callers, outbox
from ..patches.missing_results import stored_state
from .call import Call

logger = logging.getLogger("onceproof")


def unless_answered(guard: Guard, call: Call, delivery: Delivery, answer: Answer) -> Answer:
    record, database = answer.record, guard.attempts.database
    if call.has_run or record is None:
        return answer
    is_paid, waits = answer.debt is Debt.PAID, answer.verb in (Verb.PARK, Verb.RETRY)
    if record.task_id != delivery.task_id:
        with suppress(OnceproofError):  # the answer can do without either
            if not delivery.is_recorded:  # its sender did not say what this id stands for
                caller = callers.Caller(delivery.task_id, record.key, conflicts=False)
                callers.add_duplicate(database, caller, None)
            elif not waits:
                is_paid = not outbox.is_owed(database, record.key, delivery.task_id)
    if waits:
        return answer
    if is_paid:
        _restore(call, answer)
    # The outbox is cleared in bulk, a moment after the answer, unless something follows.
    elif delivery.is_followed or answer.verb is not Verb.RETURN or _stored(call) != states.SUCCESS:
        return answer
    return answer._replace(verb=Verb.PARK)


def _stored(call: Call) -> str | None:
    if call.ignores_result:
        return None
    try:
        return stored_state(call.task.backend, call.request.id)
    except Exception as error:  # each backend has its own
        logger.warning("The result of %r was not read: %s", call.key, describe(error))
        return None


def _restore(call: Call, answer: Answer) -> None:
    """If the backend has lost the answer. A caller without Onceproof can only look there."""
    if _stored(call) in (None, *states.READY_STATES) or answer.verb is Verb.REVOKE:
        return
    state = states.FAILURE if answer.error else states.SUCCESS
    outcome = redacted_error(answer.error) if answer.error else answer.value
    try:
        call.task.backend.store_result(call.request.id, outcome, state, request=call.request)
    except Exception as error:
        logger.warning("The result of %r was not stored again: %s", call.key, describe(error))
