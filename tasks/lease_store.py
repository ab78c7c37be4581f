"""The Redis client for leases. Kombu reads the URL, so every form that Celery takes works."""

from typing import Any

import redis
from kombu import Connection
from kombu.exceptions import OperationalError

from ..config.settings import Settings
from ..config.urls import is_redis
from ..jobs.errors import SetupError


def lease_url(app: Any, settings: Settings) -> str:
    broker = app.conf.broker_write_url or app.conf.broker_url
    url = settings.lease_url or (";".join(broker) if isinstance(broker, list | tuple) else broker)
    if not is_redis(url):
        raise SetupError(
            "Leases need Redis, and the broker is something else. "
            "Set lease_url, for example to redis://localhost:6379/1."
        )
    return str(url)


def key_prefix(app: Any, settings: Settings) -> str:
    shared = app.conf.broker_transport_options.get("global_keyprefix", "")
    return f"{shared}onceproof:{settings.schema_name}"


def connect(app: Any, settings: Settings) -> redis.Redis:
    url = lease_url(app, settings)
    # A call that hangs must give up in time for another try at renewing.
    timeout = min(5.0, max(1.0, settings.lease_ttl / 3))
    options = {
        **app.conf.broker_transport_options,
        "global_keyprefix": "",
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry_on_timeout": False,
        "max_connections": 2**31,
        "max_retries": 0,
    }
    uses_broker = settings.lease_url is None
    connection = Connection(
        url, transport_options=options, ssl=uses_broker and app.conf.broker_use_ssl
    )
    try:
        channel = connection.ensure_connection(max_retries=0).default_channel
    except OperationalError as error:
        raise redis.ConnectionError(str(error)) from None
    client: redis.Redis = channel.client
    client.kombu_connection = connection  # type: ignore[attr-defined]  # keeps its pool open
    return client
