"""The Redis client for leases. Kombu reads the URL, so every form that Celery takes works."""

import re
import ssl
from typing import Any
from urllib.parse import unquote

import redis
from kombu import Connection
from kombu.exceptions import OperationalError
from kombu.utils.url import parse_url

from ...config.settings import Settings
from ...config.urls import is_redis
from ...jobs.errors import SetupError

_MASTER_NAME = re.compile(r"\?master_name=([^&;]+)(?=;|$)")
_FROM_A_CLUSTER = re.compile(r"cluster|slot|^(MOVED )?\d+ \S*:\d+$", re.IGNORECASE)


class ClusterMode(redis.RedisError):
    """Leases are read and renewed many at a time, which a cluster refuses."""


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
    """Of a failover list, the first server that answers, as for Celery."""
    url = lease_url(app, settings)
    given, tls = _given_options(app, url)
    # A call that hangs must give up in time for another try at renewing.
    timeout = min(5.0, max(1.0, settings.lease_ttl / 3))
    options = {**with_timeouts(given, timeout), "global_keyprefix": "", "max_connections": 2**31}
    failures = []
    for one in [_MASTER_NAME.sub("", url)] if url.startswith("sentinel://") else url.split(";"):
        if url != _broker_url(app) and one.startswith("rediss://"):
            checking = _checking(tls, one)
            connection = Connection(one, transport_options=options, ssl=checking)
            connection.ssl = checking  # Kombu has replaced it with the URL's part alone
        else:
            connection = Connection(one, transport_options=options, ssl=tls)
        try:
            return _client(connection, key_prefix(app, settings))
        except (OperationalError, redis.ConnectionError, redis.TimeoutError) as error:
            failures.append(str(error))
    raise redis.ConnectionError("; ".join(failures))


def _client(connection: Connection, prefix: str) -> redis.Redis:
    try:
        client: redis.Redis = connection.ensure_connection(max_retries=0).default_channel.client
        # Tried rather than asked: an access list may withhold INFO, and a proxy hide its shards.
        client.mget([f"{prefix}:lease:{n}" for n in range(4)])
    except (OperationalError, redis.ResponseError) as error:
        is_answer = isinstance(error.__cause__ or error, redis.ResponseError)
        if is_answer and _FROM_A_CLUSTER.search(str(error)):
            raise ClusterMode(
                f"Redis at {connection.host} is in cluster mode, which cannot keep leases. "
                "Set lease_url to a Redis that is not."
            ) from None
        raise
    client.kombu_connection = connection  # type: ignore[attr-defined]  # keeps its pool open
    return client


def _checking(inherited: Any, url: str) -> dict[str, Any]:
    """Kombu checks no certificate unless it is asked to. We do, unless asked not to."""
    given = {**(inherited if isinstance(inherited, dict) else {}), **(_tls_in(url) or {})}
    is_checked = given.get("ssl_cert_reqs", "required") not in (ssl.CERT_NONE, "none", None)
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": is_checked, **given}


def _tls_in(urls: str) -> Any:
    try:
        return parse_url(urls.partition(";")[0]).get("ssl")
    except KeyError:
        raise SetupError("ssl_cert_reqs must be required, optional or none.") from None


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
        options = conf.broker_transport_options
        tls = _tls_in(_broker_url(app)) or conf.broker_use_ssl
    elif servers == _servers(str(conf.result_backend)):
        options = conf.result_backend_transport_options
        tls = _tls_in(str(conf.result_backend)) or conf.redis_backend_use_ssl
    else:
        options, tls = conf.broker_transport_options, None
    named = _MASTER_NAME.search(url)
    return {**options, **({"master_name": unquote(named[1])} if named else {})}, tls or False


def _servers(url: str) -> set[str]:
    """Hosts and ports, without the database's number."""
    return {re.split(r"[/?]", re.sub(r"^\w+://(.*@)?", "", one))[0] for one in url.split(";")}
