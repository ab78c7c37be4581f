"""Where Celery would send a message."""

import re
from collections.abc import Mapping
from typing import Any

from celery.app.routes import MapRoute


def are_static(app: Any) -> bool:
    """Whether a task's name alone decides its route."""
    return all(isinstance(router, MapRoute) for router in app.amqp.router.routes or ())


def destination(app: Any, routed: Mapping[str, Any]) -> tuple[str | None, tuple[str, str]]:
    """The queue's name and the (exchange, routing key), from what Celery's router has returned."""
    exchange, routing_key, queue = (
        routed.get(name) for name in ("exchange", "routing_key", "queue")
    )
    exchange = getattr(exchange, "name", exchange)
    if queue is None and exchange is None:
        queue = app.amqp.default_queue
    if isinstance(queue, str):
        queue = app.amqp.queues[queue]
    kind = routed.get("exchange_type") or getattr(
        getattr(queue, "exchange", None), "type", "direct"
    )
    if queue is not None and kind == "direct" and not (exchange and routing_key):
        return queue.name, ("", queue.name)
    if queue is not None and exchange is None:
        exchange = queue.exchange.name or app.conf.task_default_exchange
        routing_key = routing_key or queue.routing_key or app.conf.task_default_routing_key
    route = exchange or "", routing_key or ""
    if queue is not None and _is_behind(queue, *route):
        return queue.name, route
    # A route that names only an exchange comes with the default queue, which it may never reach.
    return queue_behind(app, *route) or (queue and queue.name), route


def queue_behind(app: Any, exchange: str, routing_key: str) -> str | None:
    """The queue that a delivered message came through, if the app's configuration tells."""
    if not exchange:
        return routing_key or None
    for name, queue in app.amqp.queues.items():
        if _is_behind(queue, exchange, routing_key):
            return str(name)
    return None


def _is_behind(queue: Any, exchange: str, routing_key: str) -> bool:
    return any(_leads_there(bound, exchange, routing_key) for bound in (queue, *queue.bindings))


def _leads_there(binding: Any, exchange: str, routing_key: str) -> bool:
    if not binding.exchange or binding.exchange.name != exchange:
        return False
    if binding.exchange.type == "topic":
        # Each word takes its dot with it, so that # can stand for no word at all.
        wildcards = {"*": r"\.[^.]*", "#": r"(\..*)?"}
        words = (binding.routing_key or "").split(".")
        pattern = "".join(wildcards.get(word) or re.escape(f".{word}") for word in words)
        return re.fullmatch(pattern, f".{routing_key}") is not None
    return bool(binding.exchange.type == "fanout" or binding.routing_key == routing_key)
