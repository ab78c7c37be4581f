"""Hooks into Celery's consumer and its remote control."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery.worker.control import Panel


def around_unknown_tasks(consumer: Any, hook: Callable[..., None]) -> None:
    """`hook` gets Celery's own handler, the body, the message and the error."""
    consumer.on_unknown_task = partial(hook, consumer.on_unknown_task)


def around_unreadable_messages(consumer: Any, hook: Callable[..., None]) -> None:
    """`hook` gets a call of Celery's own handler, the message and the error."""
    on_decode_error, on_invalid_task = consumer.on_decode_error, consumer.on_invalid_task
    consumer.on_decode_error = lambda message, error: hook(
        partial(on_decode_error, message, error), message, error
    )
    consumer.on_invalid_task = lambda body, message, error: hook(
        partial(on_invalid_task, body, message, error), message, error
    )


def consumed_queues(consumer: Any) -> set[str]:
    """Empty while it is not connected."""
    task_consumer = getattr(consumer, "task_consumer", None)
    return {queue.name for queue in list(task_consumer.queues)} if task_consumer else set()


def refund_rate_token(consumer: Any, task: str) -> None:
    """For a message that `rate_limit` let through, and that began no attempt."""

    def refund() -> None:
        bucket._tokens = min(bucket.capacity, bucket._tokens + 1)
        consumer._schedule_bucket_request(bucket)

    if bucket := consumer.task_buckets.get(task):
        consumer.call_soon(refund)


def reconnect_after(consumer: Any, error: type[Exception]) -> None:
    consumer.connection_errors = (*consumer.connection_errors, error)


def around_control_command(name: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the command as it was, then that command's arguments."""
    theirs, about = Panel.data[name], Panel.meta[name]

    @wraps(theirs)
    def command(*args: Any, **kwargs: Any) -> Any:
        return hook(theirs, *args, **kwargs)

    Panel.data[name] = command
    if about.alias:
        Panel.data[about.alias] = command


def ask_workers(app: Any, command: str, timeout: float) -> dict[str, Any]:
    replies = app.control.broadcast(command, reply=True, timeout=timeout) or ()
    return {worker: answer for reply in replies for worker, answer in reply.items()}
