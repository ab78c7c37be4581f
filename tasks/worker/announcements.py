"""Makes what the guard decided visible in the worker's log and in Celery's events."""

import logging
from contextlib import suppress
from enum import StrEnum
from typing import Any

from ...jobs.execution.delivery import Answer, Verb
from ...models.states import State
from ..messages.envelope import KEY_HEADER, SLOT_HEADER, is_from_outbox
from ..task import definition_of
from .call import Call

logger = logging.getLogger("onceproof")

# How the keyword arguments of a guarded task begin in events, where Flower can search them.
KEY_PREFIX = f"{{{KEY_HEADER!r}: "


class Shown(StrEnum):
    """What Celery has no state for. Each is sent as the event `task-<value>`."""

    REPLAYED = "replayed"
    PARKED = "parked"
    WAITING = "waiting"
    AWAITING_REVIEW = "awaiting_review"
    OUTCOME_UNKNOWN = "outcome_unknown"
    ABORTED = "aborted"
    CANCELLED = "cancelled"
    DENIED = "denied"
    EXPIRED = "expired"


# Celery is told that these failed, which is less than is known.
NO_FAILURES = (Shown.OUTCOME_UNKNOWN, Shown.ABORTED, Shown.CANCELLED, Shown.DENIED, Shown.EXPIRED)


def sends_events(request: Any) -> bool:
    """A worker without -E has a dispatcher too, for its heartbeats."""
    eventer = request.eventer
    if not (eventer and eventer.enabled and request.task.send_events):
        return False
    return not eventer.groups or "task" in eventer.groups


def kwargs_with_key(request: Any) -> str:
    """For the worker's main process, which announces a message before the guard has seen it."""
    shown: str = request.kwargsrepr or "{}"
    headers = request.request_dict
    key = headers.get(KEY_HEADER)
    try:
        if not is_from_outbox(headers):
            key = definition_of(request.task).key_of(request.args, request.kwargs, key, request.id)
    except Exception:  # a call that the guard will refuse
        return shown
    if shown == "{}":
        return f"{KEY_PREFIX}{key!r}}}"
    is_dict = isinstance(shown, str) and shown.startswith("{")
    return f"{KEY_PREFIX}{key!r}, {shown[1:]}" if is_dict else f"{KEY_PREFIX}{key!r}}} {shown}"


def announce(call: Call, answer: Answer) -> None:
    if answer.record is not None:
        _log(call, answer)
    if not call.sends_events:
        return
    if answer.verb is Verb.REVOKE:
        expired = call.withdrawn is State.EXPIRED
        _send(call, "revoked", terminated=False, signum=None, expired=expired)
    elif shown := _shown(answer, call.request.id):
        _send(call, shown, operation_key=call.key)


def _shown(answer: Answer, task_id: str) -> Shown | None:
    record = answer.record
    if record is None:
        return None
    is_first_caller = record.task_id == task_id
    if answer.verb is Verb.PARK and record.is_concluded:  # a copy, which shares its original's row
        return None
    if answer.verb is Verb.PARK and not is_first_caller:
        return Shown.PARKED
    if record.state.value in NO_FAILURES:
        return Shown(record.state)
    if answer.verb is Verb.RETURN and not is_first_caller:
        return Shown.REPLAYED
    # A copy of a message that is running shares its row, and must leave that alone.
    waits = {State.AWAITING_REVIEW: Shown.AWAITING_REVIEW, State.PENDING: Shown.WAITING}
    return waits.get(record.state) if answer.verb is Verb.PARK else None


def _send(call: Call, subject: str, **fields: Any) -> None:
    with suppress(Exception):  # events are for watching only
        call.task.send_event(f"task-{subject}", retry=False, **fields)


def _log(call: Call, answer: Answer) -> None:
    record, key = answer.record, call.key
    assert record is not None
    headers = call.request.headers
    # Every beat gives a slot the same id, so another id means another slot.
    is_new_slot = record.task_id != call.request.id and (
        SLOT_HEADER in headers or "celery_beat_task" in headers
    )
    if answer.is_replay and is_new_slot:
        logger.warning(
            "The periodic task %s did not run: its key %r is %s since %s. For a run in each slot, "
            "leave `key` out, or add a `slot` parameter and put {slot} in the key.",
            call.task.name,
            key,
            record.state,
            record.updated_at.isoformat(timespec="seconds"),
        )
    elif answer.is_replay or (answer.verb is Verb.PARK and record.is_concluded):
        logger.info("%r is %s already, and was not run again.", key, record.state)
    elif answer.verb is Verb.PARK:
        logger.info("%r is %s, and this message waits in the outbox.", key, record.state)
    elif record.state is State.OUTCOME_UNKNOWN:
        logger.warning("The outcome of %r is unknown.", key)
