"""Makes what the guard decided visible in the worker's log and in Celery's events."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from ..jobs.operations.delivery import Answer, Verb
from ..models.states import State

if TYPE_CHECKING:
    from .calls import Call

logger = logging.getLogger("onceproof")


def announce(call: "Call", answer: Answer) -> None:
    record, key = answer.record, call.delivery.key
    if answer.is_replay and record:
        logger.info("%r is %s already, and was not run again.", key, record.state)
    elif answer.verb is Verb.PARK and record:
        logger.info("%r is %s, and this message waits in the outbox.", key, record.state)
    elif record and record.state is State.OUTCOME_UNKNOWN:
        logger.warning("The outcome of %r is unknown.", key)
    if answer.verb is Verb.REVOKE and call.sends_events:
        with suppress(Exception):  # events are for watching only
            expired = call.delivery.withdrawn is State.EXPIRED
            call.task.send_event(
                "task-revoked", retry=False, terminated=False, signum=None, expired=expired
            )
