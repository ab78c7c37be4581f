"""Set-ups that a worker cannot serve, and so refuses at its start."""

import re
from contextlib import suppress
from typing import Any

import redis
from kombu.utils.compat import detect_environment

from ...config.settings import Settings
from ...jobs.errors import SetupError, Unavailable
from ...models.postgres.connections import Server, WrongLogin
from ..messages import redis_client

_WRONG_REDIS_LOGIN = re.compile(
    r"WRONGPASS|NOAUTH|invalid (username-)?password|Authentication required|must be called with the"
    r" client already authenticated|without any password"
)


def check_pool(pool: type) -> None:
    is_eventlet = any(kind.__module__ == "celery.concurrency.eventlet" for kind in pool.__mro__)
    if is_eventlet or detect_environment() == "eventlet":
        raise SetupError(
            "psycopg does not yield to eventlet, so one task that waits for a lock would stop "
            "them all. Use -P gevent, or -P threads."
        )


def check_servers(app: Any, settings: Settings, postgres: Server) -> None:
    """One that is down is no reason to refuse. It is checked whenever it is connected to."""
    _check_postgres(postgres, "database_url")
    if settings.listen_url:
        _check_postgres(Server(settings.listen_url), "listen_url")
    try:
        redis_client.connect(app, settings).connection_pool.disconnect()
    except redis_client.ClusterMode as error:
        raise SetupError(str(error)) from None
    except (redis.RedisError, OSError) as error:
        if _WRONG_REDIS_LOGIN.search(str(error)):
            setting = "lease_url" if settings.lease_url else "broker_url"
            raise SetupError(
                f"The Redis for leases refused the login. Correct the {setting} setting."
            ) from None


def _check_postgres(server: Server, setting: str) -> None:
    with suppress(Unavailable):
        try:
            server.connect().close()
        except WrongLogin as error:
            raise SetupError(str(error).replace("database_url", setting)) from None
