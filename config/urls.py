"""Server URLs, in the spellings that people already have in their configuration."""

import os
import re
from urllib.parse import quote, unquote

_POSTGRES_SCHEME = re.compile(
    r"(db\+|jdbc:)?(postgres|postgresql|postgis|pgsql|psql)(\+\w+)?://", re.IGNORECASE
)
_LIBPQ_KEYWORDS = re.compile(r"[a-z_]+\s*=")
_SOCKET_FILE = re.compile(r"(.*)/\.s\.PGSQL\.(\d+)")
# They tune another driver, pool or framework, and say nothing of how to reach the server.
_OTHERS_OPTIONS = frozenset(
    {
        *("prepared_statement_cache_size", "statement_cache_size", "async_fallback"),
        *("prepare_threshold", "prepareThreshold", "conn_max_age", "conn_health_checks"),
        *("pgbouncer", "schema", "currentSchema", "connection_limit", "pool_timeout", "pool"),
    }
)
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_REDIS_SCHEMES = ("redis://", "rediss://", "redis+socket://", "sentinel://")


def as_conninfo(url: object) -> str:
    """The URL as libpq reads it. The error never repeats the URL, which may hold a password."""
    text = _revealed(url)
    if scheme := _POSTGRES_SCHEME.match(text):
        credentials, at, place = _split_credentials(text[scheme.end() :])
        place, _, query = place.partition("?")
        address = f"postgresql://{credentials}{at}{place}".replace(" ", "%20")
        options = _libpq_options(query, is_jdbc=(scheme[1] or "").lower() == "jdbc:")
        return f"{address}?{options}" if options else address
    if _LIBPQ_KEYWORDS.match(text):
        return text
    raise ValueError("must be a Postgres URL, such as postgresql://user:password@host:5432/name")


def _revealed(url: object) -> str:
    """SQLAlchemy's URL and pydantic's secrets mask themselves in `str()`."""
    if hasattr(url, "render_as_string"):
        return str(url.render_as_string(hide_password=False))
    if hasattr(url, "get_secret_value"):
        return str(url.get_secret_value()).strip()
    return str(url).strip()


def _split_credentials(text: str) -> tuple[str, str, str]:
    """Where libpq does, so that a ? in a password is not taken for the query."""
    found = re.match(r"([^@/]*)(@)(.*)", text, re.DOTALL)
    return (found[1], found[2], found[3]) if found else ("", "", text)


def _libpq_options(query: str, *, is_jdbc: bool) -> str:
    options: dict[str, str] = {}
    hosts = []
    for name, _, written in (part.partition("=") for part in query.split("&") if part):
        # libpq leaves a + as it is, where SQLAlchemy has written one for a space.
        value = unquote(written.replace("+", " ") if name == "options" else written)
        if name == "host":
            hosts.append(value)
        elif name == "unix_sock" and (file := _SOCKET_FILE.fullmatch(value)):
            options["host"], options["port"] = file.groups()
        elif name not in _OTHERS_OPTIONS:
            options[name] = value
    if "ssl" in options:
        options["sslmode"] = _ssl_mode(options.pop("ssl"), options.get("sslmode"), is_jdbc=is_jdbc)
    if hosts:  # SQLAlchemy writes host=a:5432&host=b:5433
        pairs = [re.fullmatch(r"([^:]*):(\d+)", host) for host in hosts]
        options["host"] = ",".join(p[1] if p else h for p, h in zip(pairs, hosts, strict=True))
        if any(pairs):
            options["port"] = ",".join(pair[2] if pair else "" for pair in pairs)
    return "&".join(f"{name}={quote(value, safe='')}" for name, value in options.items())


def _ssl_mode(ssl: str, sslmode: str | None, *, is_jdbc: bool) -> str:
    """What other drivers' `ssl=` asks for. It never weakens an `sslmode`."""
    on = "verify-full" if is_jdbc and not sslmode else "require"
    modes = [{"true": on, "": on, "false": "disable"}.get(ssl.lower(), ssl)]
    if other := sslmode or os.environ.get("PGSSLMODE"):
        modes.append(other)
    # A word that libpq does not know is passed on, for it to refuse.
    return max(modes, key=lambda m: _SSL_MODES.index(m) if m in _SSL_MODES else len(_SSL_MODES))


def is_redis(url: object) -> bool:
    return isinstance(url, str) and url.startswith(_REDIS_SCHEMES)


def as_redis_url(url: object) -> str:
    text = ";".join(map(_revealed, url)) if isinstance(url, list | tuple) else _revealed(url)
    # Celery's result backend and redis-py each have their own word for a socket.
    text = re.sub(r"^(socket|unix)://([^?]*)", r"redis+socket://\2", text)
    if text.startswith("redis+socket://"):
        text = re.sub(r"([?&])db=", r"\1virtual_host=", text)
    if not is_redis(text):
        raise ValueError(
            "must be a Redis URL as Celery writes it: "
            "redis://, rediss://, redis+socket:// or sentinel://"
        )
    return text
