"""Where Celery's consumer would lose an operation, or say something untrue about it."""

import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import redis
from celery import signals
from celery.exceptions import TaskRevokedError
from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel
from kombu.transport import virtual

from ...jobs.base.text import describe
from ...jobs.errors import OperationFailed
from ..messages.envelope import KEY_HEADER, is_from_outbox
from ..names import APP_ATTRIBUTE
from ..patches.acknowledgements import keep_ours_in_memory
from .pool_watch import PoolWatch, active_requests
from .request import GuardedRequest

logger = logging.getLogger("onceproof")


def adapt(consumer: Any) -> None:
    """Before it starts."""
    consumer.on_unknown_task = partial(_wait_for_newer_worker, consumer, consumer.on_unknown_task)
    # Redis that is full or read-only answers with an error, at which the worker would exit.
    consumer.connection_errors = (*consumer.connection_errors, redis.ResponseError)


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
def _outlast_failed_acknowledgements(request: Any, **_: Any) -> None:
    """With late acknowledgement, a message can outlive its connection, or be refused by Redis.

    Kombu would then end the worker, or count the message against its prefetch limit for ever.
    """
    channel = request.message.channel
    is_new = isinstance(channel, virtual.Channel) and "basic_ack" not in vars(channel)
    if is_new and _pool_watch_of(request.app):
        keep_ours_in_memory(channel.qos)
        channel.basic_ack = partial(_settle_or_forget, channel.qos, channel.basic_ack)
        channel.basic_reject = partial(_settle_or_forget, channel.qos, channel.basic_reject)
        channel.qos.restore_unacked = partial(_restore_or_forget, channel.qos.restore_unacked)


def _settle_or_forget(qos: Any, settle: Callable[..., None], tag: str, **options: Any) -> None:
    try:
        settle(tag, **options)
    except Exception as error:
        logger.warning("The broker may deliver a message again: %s", describe(error))
        virtual.QoS.ack(qos, tag)  # only in this process


def _restore_or_forget(restore: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return restore(*args, **options)
    except Exception as error:
        logger.warning("Unfinished messages did not go back to the broker: %s", describe(error))
        return []


def _pool_watch_of(app: Any) -> PoolWatch | None:
    once = getattr(app, APP_ATTRIBUTE, None)
    pool_watch: PoolWatch | None = once and once._runtime.pool_watch
    return pool_watch


@signals.task_received.connect(weak=False)
def _refuse_operations_for_unguarded_tasks(request: Any, **_: Any) -> None:
    """A plain task leaves no receipt, so the relay would have it run again and again."""
    headers = request.request_dict
    if isinstance(request, GuardedRequest) or not is_from_outbox(headers):
        return
    if pool_watch := _pool_watch_of(request.app):
        reason = (
            f"{request.type} has no guard. Define it with @once.task, then retry this operation."
        )
        logger.error("%r was not run: %s", headers[KEY_HEADER], reason)
        request.execute_using_pool = partial(_drop, request)
        pool_watch.report_unguarded(headers[KEY_HEADER], request.id, reason)
        request.task.backend.mark_as_failure(
            request.id,
            OperationFailed(reason),
            request=request._context,
            store_result=request.store_errors,
        )


def _drop(request: Any, *_: Any, **__: Any) -> None:
    state.task_ready(request)
    request.acknowledge()
    raise TaskRevokedError(request.id)  # gives back its place in the pool


def _also_in_postgres(revoke: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(revoke)
    def revoke_durably(panel: Any, task_id: Any, **options: Any) -> Any:
        pool_watch = _pool_watch_of(panel.app)
        if pool_watch is None:
            return revoke(panel, task_id=task_id, **options)
        task_ids = [str(one) for one in maybe_list(task_id) or ()]
        # Celery stores REVOKED for any id that is not running right here, applied or not.
        spared = pool_watch.revoke(task_ids) - {request.id for request in active_requests()}
        state.revoked.update(spared)
        return revoke(panel, task_id=[one for one in task_ids if one not in spared], **options)

    return revoke_durably


# Celery sends no signal for a revoke until the message arrives, which may be days later.
Panel.data["revoke"] = _also_in_postgres(Panel.data["revoke"])
Panel.data["terminate"] = _also_in_postgres(Panel.data["terminate"])
