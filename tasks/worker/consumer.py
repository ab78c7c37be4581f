"""Where Celery's consumer would lose an operation, or say something untrue about it."""

import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import redis
from celery import signals
from celery.utils.functional import maybe_list
from celery.worker import state

from ...jobs.base.text import describe, shortened
from ...jobs.errors import InvalidCall, OperationFailed
from ...models.outbox import Obstacle
from ..messages.envelope import KEY_HEADER, is_from_outbox
from ..messages.packs import is_pack
from ..names import MARKER_TASK
from ..patches import channel
from ..patches.consumer import (
    around_control_command,
    around_unknown_tasks,
    around_unreadable_messages,
    reconnect_after,
)
from ..patches.request import context_of, never_execute
from ..task import definition_named
from . import scheduled
from .log_records import consumer_saying
from .pool_watch import PoolWatch, active_requests
from .request import GuardedRequest

logger = logging.getLogger("onceproof")


def adapt(consumer: Any) -> None:
    """Before it starts."""
    around_unknown_tasks(consumer, partial(_wait_for_newer_worker, consumer))
    around_unreadable_messages(consumer, partial(_account_for_unreadable, consumer))
    # Redis that is full or read-only answers with an error, at which the worker would exit.
    reconnect_after(consumer, redis.ResponseError)
    channel.unwatch_before_closing()
    _extend_remote_control()


def _wait_for_newer_worker(
    consumer: Any, fail: Callable[..., None], body: Any, message: Any, error: Exception
) -> None:
    """Celery would tell the caller that it failed, though the outbox sends it again."""
    headers = message.headers or {}
    if headers.get("task") == MARKER_TASK:
        if pool_watch := PoolWatch.of(consumer.app):
            pool_watch.holdings.note_arrival(headers)
        message.ack_log_error(logger, consumer.connection_errors)
        return
    if not is_from_outbox(headers):
        fail(body, message, error)
        return
    logger.error(
        "This worker has no task %r. %r waits for one that has.",
        headers.get("task"),
        headers.get(KEY_HEADER),
    )
    _turn_away(consumer, message, Obstacle.UNKNOWN_TASK, "it is not registered")


def _account_for_unreadable(
    consumer: Any, drop: Callable[[], None], message: Any, error: Exception
) -> None:
    """Celery would drop it, and tell neither the outbox nor the caller."""
    headers = message.headers or {}
    cause = describe(error)
    if is_from_outbox(headers):
        logger.error(
            "This worker cannot read %r, which waits for one that can: %s",
            headers.get(KEY_HEADER),
            cause,
        )
        _turn_away(consumer, message, Obstacle.UNREADABLE, cause)
        return
    task = headers.get("task")
    if not definition_named(consumer.app, str(task)):
        drop()
        return
    with consumer_saying(f"{task}[{headers.get('id')}] cannot be read, and is dropped: {cause}"):
        drop()
    # One that comes for the second time may have been run by a worker that could read it.
    if not (message.delivery_info or {}).get("redelivered"):
        refusal = InvalidCall(f"The worker {consumer.hostname} cannot read this call ({cause}).")
        try:
            consumer.app.backend.mark_as_failure(headers["id"], refusal)
        except Exception as failure:
            logger.error("Its caller was not told: %s", describe(failure))


def _turn_away(consumer: Any, message: Any, obstacle: Obstacle, cause: str) -> None:
    key, task_id = str(message.headers.get(KEY_HEADER)), str(message.headers.get("id"))
    if pool_watch := PoolWatch.of(consumer.app):
        reason = shortened(f"{obstacle.preamble}on {consumer.hostname}, {cause}")
        pool_watch.report_turned_away(key, task_id, reason)
    message.ack_log_error(logger, consumer.connection_errors)


@signals.task_received.connect(weak=False)
def _receive(request: Any, **_: Any) -> None:
    if (pool_watch := PoolWatch.of(request.app)) is None:
        return
    adapt_channel(request.message)
    if not is_from_outbox(request.request_dict):
        return
    if is_guarded := isinstance(request, GuardedRequest):
        pool_watch.holdings.take(request)
        pool_watch.holdings.note_arrival(request.request_dict)
    if not (is_guarded and isinstance(request.kwargs, (dict, Mapping))):  # it would miss the guard
        _stop(request, pool_watch)


def adapt_channel(message: Any) -> None:
    channel.adapt(message.channel, _is_in_outbox)


def _is_in_outbox(headers: Mapping[str, Any]) -> bool:
    return is_from_outbox(headers) or is_pack(headers)


def _stop(request: Any, pool_watch: PoolWatch) -> None:
    """It would leave no receipt, so the relay would send it again and again."""
    key = request.request_dict[KEY_HEADER]
    never_execute(request)
    if isinstance(request, GuardedRequest):
        cause = f"its keyword arguments are a {type(request.kwargs).__name__}"
        logger.error("%r cannot be read: %s", key, cause)
        pool_watch.report_turned_away(key, request.id, Obstacle.UNREADABLE.preamble + cause)
        return
    reason = f"{request.type} has no guard. Define it with @once.task, then retry this operation."
    logger.error("%r was not run: %s", key, reason)
    pool_watch.report_unguarded(key, request.id, reason)
    request.task.backend.mark_as_failure(
        request.id,
        OperationFailed(reason),
        request=context_of(request),
        store_result=request.store_errors,
    )


@cache
def _extend_remote_control() -> None:
    around_control_command("scheduled", scheduled.with_the_outbox)
    # Celery sends no signal for a revoke until the message arrives, which may be days later.
    for command in ("revoke", "terminate"):
        around_control_command(command, _revoke_in_postgres_too)


def _revoke_in_postgres_too(
    revoke: Callable[..., Any], panel: Any, task_id: Any, **options: Any
) -> Any:
    pool_watch = PoolWatch.of(panel.app)
    if pool_watch is None:
        return revoke(panel, task_id=task_id, **options)
    task_ids = [str(one) for one in maybe_list(task_id) or ()]
    pool_watch.before_revoke(task_ids)
    # Celery stores REVOKED for any id that is not running right here, applied or not.
    spared = pool_watch.revoke(task_ids) - {request.id for request in active_requests()}
    state.revoked.update(spared)
    return revoke(panel, task_id=[one for one in task_ids if one not in spared], **options)
