"""Shows `celery inspect scheduled`, and so Flower, the calls that wait in Postgres."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from threading import Thread
from typing import Any

from ...jobs.base.masking import masked, masked_args
from ...jobs.base.text import describe
from ...models import outbox
from ...models.outbox import Message
from ..messages import envelope, secret_parameters
from ..names import APP_ATTRIBUTE
from .pool_watch import PoolWatch

logger = logging.getLogger("onceproof")

_MOST = 1000
_LONGEST_BODY = 4096
_PATIENCE = 0.5  # `inspect` waits one second, and the worker takes no message meanwhile
_TIMER_PRIORITY = 6  # Celery's, for every message with a time


def with_the_outbox(theirs: Callable[..., Any], panel: Any, **options: Any) -> Any:
    in_memory = theirs(panel, **options)
    if PoolWatch.of(panel.app) is None:
        return in_memory
    found: Future[list[dict[str, Any]]] = Future()
    Thread(target=_look, args=(panel.app, panel.hostname, found), daemon=True).start()
    try:
        return [*in_memory, *found.result(_PATIENCE)]
    except Exception as error:
        logger.warning("Calls that wait in Postgres are not listed: %s", describe(error))
        return in_memory


def _look(app: Any, worker: str, found: Future[list[dict[str, Any]]]) -> None:
    try:
        database = getattr(app, APP_ATTRIBUTE).runtime.database
        rows = outbox.scheduled(database, worker, app.conf.task_default_queue, _MOST, _LONGEST_BODY)
        found.set_result([_entry(app, worker, *row) for row in rows])
    except Exception as error:
        found.set_exception(error)


def _entry(app: Any, worker: str, due_at: datetime, message: Message) -> dict[str, Any]:
    stored = envelope.opened(message.envelope)
    exchange, routing_key = stored.get("route") or ("", message.queue)
    args, kwargs = _arguments(app, message, stored.get("headers", {}))
    request = {
        "id": message.task_id,
        "name": message.task,
        "type": message.task,
        "args": args,
        "kwargs": kwargs,
        "hostname": worker,
        "time_start": None,
        "acknowledged": False,
        "worker_pid": None,
        "delivery_info": {
            "exchange": exchange,
            "routing_key": routing_key,
            "priority": stored.get("properties", {}).get("priority") or 0,
            "redelivered": False,
        },
    }
    eta = due_at.astimezone(UTC).isoformat()
    return {"eta": eta, "priority": _TIMER_PRIORITY, "request": request}


def _arguments(app: Any, message: Message, headers: dict[str, Any]) -> tuple[Any, Any]:
    """Left out unless they are short, plain data, and this worker knows which are secret."""
    task, is_hidden = app.tasks.get(message.task), {"argsrepr", "kwargsrepr"} & headers.keys()
    if task is not None and not is_hidden and message.body.content_type == "application/json":
        with suppress(Exception):
            args, kwargs = getattr(app, APP_ATTRIBUTE).codec.load_arguments(message.body)
            return masked_args(args, secret_parameters.positions(task)), masked(kwargs)
    return "(...)", "{...}"
