"""Runs the operations that share one Celery message. Each gets its own result and hooks."""

import logging
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import states
from celery.app.task import Context

from ...jobs.base.redaction import secrets_of_call
from ...jobs.base.text import describe
from ...jobs.execution.delivery import Answer, Delivery, Mode, Verb
from ...jobs.execution.pack import run_pack
from ...jobs.liveness.leases import new_token
from ...models.payload import Payload
from ..messages import envelope
from ..messages.notes import PROPERTY, Notes, notes_of
from ..messages.packs import Member
from ..messages.secret_parameters import secrets_of
from ..messages.serialisation import KombuCodec
from ..task import OnceTask
from .call import Call
from .calls import Calls, as_celery_error, fit_to_write, redelivery

logger = logging.getLogger("onceproof")


def run_members(
    calls: Calls, codec: KombuCodec, carrier: Any, name: str, members: Sequence[Sequence[str]]
) -> dict[str, int]:
    """A member that is not answered stays in the outbox, and is sent again by itself."""
    task = carrier.app.tasks.get(name)
    if not isinstance(task, OnceTask):
        logger.error(
            "This worker has no guarded task %r. Its operations wait for one that has.", name
        )
        return {}
    token = notes_of(carrier.request).get("token") or new_token()
    readable = []
    for member in members:
        try:
            readable.append(
                calls.new(task, _request(codec, carrier.request, Member(*member), token))
            )
        except Exception as error:
            logger.error("%r cannot be read: %s", member[0], describe(error))
    requests = [call.request for call in readable]
    reset = secrets_of_call.set(cache(lambda: set(secrets_of(task, requests))))
    try:
        return _run(calls, readable)
    finally:
        secrets_of_call.reset(reset)


def _run(calls: Calls, readable: Sequence[Call]) -> dict[str, int]:
    counts: dict[str, int] = {}
    if not readable:
        return counts
    deliveries = [call.delivery(Mode.WORKER) for call in readable]
    call_of = dict(zip(map(id, deliveries), readable, strict=True))
    try:
        with closing(run_pack(calls.guard, deliveries)) as answers:
            for delivery, answer in answers:
                counts[answer.verb.value] = counts.get(answer.verb.value, 0) + 1
                _tell(calls, call_of[id(delivery)], delivery, fit_to_write(answer))
    except Exception as error:
        raise redelivery(error) from None
    return counts


def _tell(calls: Calls, call: Call, delivery: Delivery, answer: Answer) -> None:
    told = answer._replace(error=as_celery_error(answer)) if answer.verb is Verb.RAISE else answer
    try:
        _store(call, told)
    except Exception as error:
        logger.error("The outcome of %r was not stored: %s", call.key, describe(error))
    else:
        calls.guard.acknowledge(delivery, told, at_once=False)
        if call.is_due_hooks(told):
            _run_hooks(call, told)


def _request(codec: KombuCodec, carrier: Any, member: Member, token: str) -> Context:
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
        properties={PROPERTY: Notes(token=token, content_type=body_type)},
    )


def _store(call: Call, answer: Answer) -> None:
    task, request = call.task, call.request
    if answer.verb is Verb.RETURN:
        if not call.ignores_result:
            task.backend.mark_as_done(request.id, answer.value, request)
    elif answer.verb is Verb.RAISE and answer.error is not None:
        logger.error("%s for %r raised %s", task.name, call.key, describe(answer.error))
        if call.stores_errors:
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
        logger.exception("A hook of %s raised for %r.", task.name, call.key)
