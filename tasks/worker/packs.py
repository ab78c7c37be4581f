"""Runs the operations that share one Celery message. Each gets its own result and hooks."""

import logging
from collections.abc import Sequence
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import states
from celery.app.task import Context

from ...jobs.base.text import describe
from ...jobs.execution.guard import new_token
from ...jobs.operations.delivery import Answer, Mode, Verb
from ...models.outbox import Outgoing
from ...models.payload import Payload
from ..messages import envelope
from ..messages.serialisation import KombuCodec
from ..names import NOTES_PROPERTY
from ..task import OnceTask
from .calls import Call, Calls, as_celery_error, redelivery

logger = logging.getLogger("onceproof")


def member_of(row: Outgoing) -> list[str | None]:
    """As it travels in a batch's message: key, task id, envelope, body type and body."""
    message = row.message
    return [row.key, message.task_id, message.envelope, *message.body]


def run_pack(
    calls: Calls, codec: KombuCodec, carrier: Any, name: str, members: Sequence[Sequence[str]]
) -> dict[str, int]:
    """A member that is not answered stays in the outbox, and is sent again by itself."""
    task = carrier.app.tasks.get(name)
    if not isinstance(task, OnceTask):
        logger.error(
            "This worker has no guarded task %r. Its operations wait for one that has.", name
        )
        return {}
    notes = (carrier.request.properties or {}).get(NOTES_PROPERTY) or {"token": new_token()}
    readable = []
    for member in members:
        try:
            request = _request(codec, carrier.request, member, notes["token"])
            readable.append(Call(task, request, calls, Mode.WORKER))
        except Exception as error:
            logger.error("%r cannot be read: %s", member[0], describe(error))
    try:
        answers = calls.guard.run_pack([call.delivery for call in readable]) if readable else []
    except Exception as error:
        raise redelivery(error) from None
    counts: dict[str, int] = {}
    for call, answer in zip(readable, answers, strict=True):
        counts[answer.verb.value] = counts.get(answer.verb.value, 0) + 1
        try:
            _store(call, answer)
        except Exception as error:
            logger.error("The outcome of %r was not stored: %s", call.delivery.key, describe(error))
        else:
            calls.guard.acknowledge(call.delivery, answer, at_once=False)
            _run_hooks(call, answer)
        call.close()
    return counts


def _request(codec: KombuCodec, carrier: Any, member: Sequence[str], token: str) -> Context:
    key, task_id, sealed, body_type, body = member
    args, kwargs = codec.load_arguments(Payload(body_type, body))
    stored = envelope.opened(sealed)
    headers = stored.get("headers", {})
    custom = {name: value for name, value in headers.items() if not hasattr(Context, name)}
    return Context(
        {"root_id": task_id, "ignore_result": None, **headers},
        id=task_id,
        args=args,
        kwargs=kwargs,
        headers={**custom, envelope.KEY_HEADER: key, envelope.RECORDED_HEADER: task_id},
        called_directly=False,
        hostname=carrier.hostname,
        delivery_info=carrier.delivery_info,
        reply_to=stored.get("properties", {}).get("reply_to"),
        properties={NOTES_PROPERTY: {"token": token, "content_type": body_type}},
    )


def _store(call: Call, answer: Answer) -> None:
    task, request = call.task, call.request
    ignores = task.ignore_result if request.ignore_result is None else request.ignore_result
    if answer.verb is Verb.RETURN:
        if not ignores:
            task.backend.mark_as_done(request.id, answer.value, request)
    elif answer.verb is Verb.RAISE:
        answer.error = as_celery_error(answer)
        logger.error("%s for %r raised %s", task.name, call.delivery.key, describe(answer.error))
        if not ignores or task.store_errors_even_if_ignored:
            task.backend.mark_as_failure(request.id, answer.error, request=request)


def _run_hooks(call: Call, answer: Answer) -> None:
    task, request = call.task, call.request
    about = request.id, request.args, request.kwargs
    try:
        if answer.verb is Verb.RETURN:
            task.on_success(answer.value, *about)
            task.after_return(states.SUCCESS, answer.value, *about, None)
        elif answer.error is not None and answer.verb in (Verb.RAISE, Verb.RETRY):
            error = answer.error
            info = (
                ExceptionInfo((type(error), error, error.__traceback__))
                if error.__traceback__
                else None
            )
            if answer.verb is Verb.RETRY:
                task.on_retry(error, *about, info)
            else:
                task.on_failure(error, *about, info)
                task.after_return(states.FAILURE, error, *about, None)
    except Exception:
        logger.exception("A hook of %s raised for %r.", task.name, call.delivery.key)
