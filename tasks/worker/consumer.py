"""Where Celery's consumer would lose an operation, or say something untrue about it."""

import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import redis
from celery import signals
from celery.utils.functional import maybe_list
from celery.worker import state

from ...jobs.errors import OperationFailed
from ..messages.envelope import KEY_HEADER, is_from_outbox
from ..messages.packs import is_pack
from ..patches import channel
from ..patches.consumer import around_control_command, around_unknown_tasks, reconnect_after
from ..patches.request import context_of, never_execute
from .pool_watch import PoolWatch, active_requests
from .request import GuardedRequest

logger = logging.getLogger("onceproof")


def adapt(consumer: Any) -> None:
    """Before it starts."""
    around_unknown_tasks(consumer, partial(_wait_for_newer_worker, consumer))
    # Redis that is full or read-only answers with an error, at which the worker would exit.
    reconnect_after(consumer, redis.ResponseError)
    _make_revokes_durable()


def _wait_for_newer_worker(
    consumer: Any, fail: Callable[..., None], body: Any, message: Any, error: Exception
) -> None:
    """Celery would tell the caller that it failed, though the outbox sends it again."""
    headers = message.headers or {}
    if not is_from_outbox(headers):
        fail(body, message, error)
        return
    logger.error(
        "This worker has no task %r. %r waits for one that has.",
        headers.get("task"),
        headers.get(KEY_HEADER),
    )
    message.ack_log_error(logger, consumer.connection_errors)


@signals.task_received.connect(weak=False)
def _adapt_channel(request: Any, **_: Any) -> None:
    if PoolWatch.of(request.app):
        channel.adapt(request.message.channel, _is_in_outbox)


def _is_in_outbox(headers: Mapping[str, Any]) -> bool:
    return is_from_outbox(headers) or is_pack(headers)


@signals.task_received.connect(weak=False)
def _refuse_operations_for_unguarded_tasks(request: Any, **_: Any) -> None:
    """A plain task leaves no receipt, so the relay would have it run again and again."""
    headers = request.request_dict
    if isinstance(request, GuardedRequest) or not is_from_outbox(headers):
        return
    if pool_watch := PoolWatch.of(request.app):
        reason = (
            f"{request.type} has no guard. Define it with @once.task, then retry this operation."
        )
        logger.error("%r was not run: %s", headers[KEY_HEADER], reason)
        never_execute(request)
        pool_watch.report_unguarded(headers[KEY_HEADER], request.id, reason)
        request.task.backend.mark_as_failure(
            request.id,
            OperationFailed(reason),
            request=context_of(request),
            store_result=request.store_errors,
        )


@cache
def _make_revokes_durable() -> None:
    """Celery sends no signal for a revoke until the message arrives, which may be days later."""
    for command in ("revoke", "terminate"):
        around_control_command(command, _revoke_in_postgres_too)


def _revoke_in_postgres_too(
    revoke: Callable[..., Any], panel: Any, task_id: Any, **options: Any
) -> Any:
    pool_watch = PoolWatch.of(panel.app)
    if pool_watch is None:
        return revoke(panel, task_id=task_id, **options)
    task_ids = [str(one) for one in maybe_list(task_id) or ()]
    # Celery stores REVOKED for any id that is not running right here, applied or not.
    spared = pool_watch.revoke(task_ids) - {request.id for request in active_requests()}
    state.revoked.update(spared)
    return revoke(panel, task_id=[one for one in task_ids if one not in spared], **options)
