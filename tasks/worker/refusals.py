"""Set-ups that a worker cannot serve, and so refuses at its start."""

from contextlib import suppress
from typing import Any

import redis
from kombu.utils.compat import detect_environment

from ...config.settings import Settings
from ...jobs.errors import SetupError, Unavailable
from ...models.postgres.connections import Server
from ..messages import redis_client


def check_pool(pool: type) -> None:
    is_eventlet = any(kind.__module__ == "celery.concurrency.eventlet" for kind in pool.__mro__)
    if is_eventlet or detect_environment() == "eventlet":
        raise SetupError(
            "psycopg does not yield to eventlet, so one task that waits for a lock would stop "
            "them all. Use -P gevent, or -P threads."
        )


def check_servers(app: Any, settings: Settings, postgres: Server) -> None:
    """One that is down is no reason to refuse. It is checked whenever it is connected to."""
    with suppress(Unavailable):
        postgres.connect().close()
    try:
        redis_client.connect(app, settings).connection_pool.disconnect()
    except redis_client.ClusterMode as error:
        raise SetupError(str(error)) from None
    except (redis.RedisError, OSError):
        pass
