"""Keeps a test's messages and results away from every real worker and every other test."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

from celery.app import backends
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from kombu.transport import memory, virtual

Sent = deque[tuple[str, Any]]  # each message, with its queue
CONTROL_QUEUE = "onceproof.testing.control"


class _Channel(memory.Channel):
    """All queues share one line, so messages are run in the order in which they were sent."""

    sent: ClassVar[Sent] = deque()

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        self.sent.append((queue, self.message_to_python(message)))

    def _put_fanout(self, exchange: str, message: Any, *_: Any, **__: Any) -> None:
        if exchange.endswith(".pidbox"):
            self._put(CONTROL_QUEUE, message)
        elif "task" in message["headers"]:
            self._put(exchange, message)

    def message_to_python(self, raw_message: Any) -> Any:
        return self.Message(raw_message, channel=self)

    def _size(self, queue: str) -> int:
        return sum(name == queue for name, _ in self.sent)


class _Transport(memory.Transport):
    Channel = _Channel
    global_state = virtual.BrokerState()


@contextmanager
def captured_messages(app: Any) -> Iterator[Sent]:
    """Replaces the connections and not the settings, which the environment would overrule."""

    def connect(*_: Any, **__: Any) -> Any:
        return app.amqp.Connection(transport=_Transport)

    with (
        patch.multiple(app, connection_for_write=connect, connection_for_read=connect, _pool=None),
        patch.object(app.amqp, "_producer_pool", None),
        patch.object(app, "control", type(app.control)(app)),  # it keeps the pool that it saw
    ):
        try:
            yield _Channel.sent
        finally:
            _Channel.sent.clear()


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
        return backend

    with patch.multiple(
        app, _get_backend=new_backend, _backend_cache=None, _local=threading.local()
    ):
        try:
            yield
        finally:
            _erase(made, prefix)


def _erase(made: list[Any], prefix: str) -> None:
    if made and (keys := list(made[0].client.scan_iter(f"{prefix}*", count=10_000))):
        made[0].client.delete(*keys)
    for backend in made:
        backend.result_consumer.stop()
        backend.result_consumer._pubsub = None  # or a result that is collected later reconnects
        backend.client.connection_pool.disconnect()
