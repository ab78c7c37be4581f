"""The Redis client for leases. Kombu reads the URL, so every form that Celery takes works."""

import re
from typing import Any
from urllib.parse import unquote

import redis
from kombu import Connection
from kombu.exceptions import OperationalError

from ...config.settings import Settings
from ...config.urls import is_redis
from ...jobs.errors import SetupError

_MASTER_NAME = re.compile(r"\?master_name=([^&;]+)(?=;|$)")


def lease_url(app: Any, settings: Settings) -> str:
    url = settings.lease_url or _broker_url(app)
    if not is_redis(url):
        raise SetupError(
            "Leases need Redis, and the broker is something else. "
            "Set lease_url, for example to redis://localhost:6379/1."
        )
    if url.startswith("sentinel://") and "master_name" not in _given_options(app, url)[0]:
        raise SetupError(
            "A sentinel:// URL needs the name of its master. Set master_name in "
            "broker_transport_options, or end lease_url with ?master_name=mymaster."
        )
    return url


def key_prefix(app: Any, settings: Settings) -> str:
    shared = app.conf.broker_transport_options.get("global_keyprefix", "")
    return f"{shared}onceproof:{settings.schema_name}"


def connect(app: Any, settings: Settings) -> redis.Redis:
    url = lease_url(app, settings)
    given, ssl = _given_options(app, url)
    # A call that hangs must give up in time for another try at renewing.
    timeout = min(5.0, max(1.0, settings.lease_ttl / 3))
    options = {**with_timeouts(given, timeout), "global_keyprefix": "", "max_connections": 2**31}
    connection = Connection(_MASTER_NAME.sub("", url), transport_options=options, ssl=ssl)
    try:
        channel = connection.ensure_connection(max_retries=0).default_channel
    except OperationalError as error:
        raise redis.ConnectionError(str(error)) from None
    client: redis.Redis = channel.client
    client.kombu_connection = connection  # type: ignore[attr-defined]  # keeps its pool open
    return client


def with_timeouts(transport_options: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Kombu's sockets have none, and our own loops do the trying again."""
    timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    options = {**transport_options, **timeouts, "retry_on_timeout": False, "max_retries": 0}
    if "master_name" in options:
        options["sentinel_kwargs"] = {**(options.get("sentinel_kwargs") or {}), **timeouts}
    return options


def _broker_url(app: Any) -> str:
    url = app.conf.broker_write_url or app.conf.broker_url or ""
    return ";".join(url) if isinstance(url, list | tuple) else str(url)


def _given_options(app: Any, url: str) -> tuple[dict[str, Any], Any]:
    """The transport options and TLS settings that the app has for this server."""
    conf = app.conf
    servers = _servers(url)
    if servers == _servers(_broker_url(app)):
        options, ssl = conf.broker_transport_options, conf.broker_use_ssl
    elif servers == _servers(str(conf.result_backend)):
        options, ssl = conf.result_backend_transport_options, conf.redis_backend_use_ssl
    else:
        options, ssl = conf.broker_transport_options, None
    named = _MASTER_NAME.search(url)
    return {**options, **({"master_name": unquote(named[1])} if named else {})}, ssl or False


def _servers(url: str) -> set[str]:
    """Hosts and ports, without the database's number."""
    return {re.split(r"[/?]", re.sub(r"^\w+://(.*@)?", "", one))[0] for one in url.split(";")}
