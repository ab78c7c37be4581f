"""Keeps a test's messages and results away from every real worker and every other test."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery.app import backends
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend

from ..patches.isolation import backends_from, disconnect, memory_broker
from ..patches.missing_results import backed_up
from ..services import services_of

Sent = deque[tuple[str, Any]]  # each message, with its queue
CONTROL_QUEUE = "onceproof.testing.control"


@contextmanager
def captured_messages(app: Any) -> Iterator[Sent]:
    """All queues share one line, so messages are run in the order in which they were sent."""
    sent: Sent = deque()

    def put(queue: str, message: Any) -> None:
        sent.append((queue, message))

    def fan_out(exchange: str, message: Any) -> None:
        if exchange.endswith(".pidbox"):
            put(CONTROL_QUEUE, message)
        elif "task" in message.headers:
            put(exchange, message)

    with memory_broker(app, put, fan_out, lambda queue: sum(name == queue for name, _ in sent)):
        yield sent


@contextmanager
def separate_results(app: Any, prefix: str, redis_url: str, *, is_apps_own: bool) -> Iterator[None]:
    """Results go to Redis, under keys that are removed afterwards."""
    named = app.backend_cls or app.conf.result_backend
    kind, url = backends.by_url(named, app.loader)
    # Django's backends follow Django's test settings.
    if issubclass(kind, DisabledBackend) or str(named).startswith("django-"):
        yield
        return
    if not (is_apps_own and issubclass(kind, RedisBackend)):
        kind, url = backends.by_url(redis_url, app.loader)
    made = []

    def new_backend() -> Any:
        made.append(backend := kind(app=app, url=url))
        for name in ("task_keyprefix", "group_keyprefix", "chord_keyprefix"):
            setattr(backend, name, prefix.encode() + getattr(backend, name))
        return backed_up(backend, lambda: services_of(app).lost_results)

    with backends_from(app, new_backend):
        try:
            yield
        finally:
            _erase(made, prefix)


def _erase(made: list[Any], prefix: str) -> None:
    if made and (keys := list(made[0].client.scan_iter(f"{prefix}*", count=10_000))):
        made[0].client.delete(*keys)
    for backend in made:
        disconnect(backend)
