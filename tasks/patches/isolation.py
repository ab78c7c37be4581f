"""Takes an app off its real broker and result backend, for the length of a test."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from celery import _state
from kombu.transport import memory, virtual


def active_apps() -> list[Any]:
    return list(_state._get_active_apps())


@contextmanager
def memory_broker(
    app: Any,
    put: Callable[[str, Any], None],
    fan_out: Callable[[str, Any], None],
    size: Callable[[str], int],
) -> Iterator[None]:
    """Replaces the connections and not the settings, which the environment would overrule."""

    class Channel(memory.Channel):
        def _put(self, queue: str, message: Any, **_: Any) -> None:
            put(queue, self.Message(message, channel=self))

        def _put_fanout(self, exchange: str, message: Any, *_: Any, **__: Any) -> None:
            fan_out(exchange, self.Message(message, channel=self))

        def _size(self, queue: str) -> int:
            return size(queue)

    transport = type("Transport", (memory.Transport,), {"Channel": Channel, "global_state": _STATE})

    def connect(*_: Any, **__: Any) -> Any:
        return app.amqp.Connection(transport=transport)

    with (
        patch.multiple(app, connection_for_write=connect, connection_for_read=connect, _pool=None),
        patch.object(app.amqp, "_producer_pool", None),
        patch.object(app, "control", type(app.control)(app)),  # it keeps the pool that it saw
    ):
        yield


_STATE = virtual.BrokerState()


def backends_from(app: Any, make: Callable[[], Any]) -> AbstractContextManager[Any]:
    return patch.multiple(app, _get_backend=make, _backend_cache=None, _local=threading.local())


def disconnect(backend: Any) -> None:
    backend.result_consumer.stop()
    backend.result_consumer._pubsub = None  # or a result that is collected later reconnects
    backend.client.connection_pool.disconnect()


def fresh_tracer(task: Any) -> AbstractContextManager[Any]:
    """A tracer holds on to `task.run`, which the next test may have replaced with a mock."""
    return patch.object(task, "__trace__", None)
