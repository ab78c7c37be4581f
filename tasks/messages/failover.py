"""Which broker of a failover list to use."""

from typing import Any
from weakref import WeakKeyDictionary, ref

from kombu.utils.url import url_to_parts

_consumers: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()


def follow(consumer: Any) -> None:
    """Keeps this process's relay on its consumer's broker. On another, nobody may be listening."""
    _consumers[consumer.app] = ref(consumer)


def connect(app: Any, connection: Any) -> None:
    """Tries each broker once, and does not wait."""
    url = _consumed_url(app, connection)
    if url:
        connection.switch(url)
    others = len(connection.alt) - 1 if _is_a_list(connection) and not url else 0
    connection.ensure_connection(max_retries=others)


def is_left_behind(app: Any, connection: Any) -> bool:
    """Whether the consumer has moved to another broker of the list."""
    url = _consumed_url(app, connection)
    return url is not None and not _leads_to(url, connection)


def _consumed_url(app: Any, connection: Any) -> str | None:
    if not _is_a_list(connection) or app not in _consumers:
        return None
    consumed = getattr(_consumers[app](), "connection", None)
    if consumed is None:
        return None
    return next((url for url in connection.alt if _leads_to(url, consumed)), None)


def _is_a_list(connection: Any) -> bool:
    """Sentinels are listed too, but all lead to one master."""
    return len(connection.alt) > 1 and not connection.alt[0].startswith("sentinel://")


def _leads_to(url: str, connection: Any) -> bool:
    parts = url_to_parts(url)
    usual_port = connection.transport.default_connection_params.get("port")
    listed = _host(parts.hostname), parts.port or usual_port
    return listed == (_host(connection.hostname), connection.port or usual_port)


def _host(name: str | None) -> str:
    """As Kombu's AMQP transport rewrites it on connecting."""
    return "127.0.0.1" if name in (None, "localhost") else str(name)
