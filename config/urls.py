"""Server URLs, in the spellings that people already have in their configuration."""

import re

_POSTGRES_SCHEME = re.compile(r"(postgres|postgresql|postgis|pgsql)(\+\w+)?://", re.IGNORECASE)
_LIBPQ_KEYWORDS = re.compile(r"\s*(host|hostaddr|port|dbname|user|service)\s*=")
_REDIS_SCHEMES = ("redis://", "rediss://", "redis+socket://", "sentinel://")


def as_conninfo(url: object) -> str:
    """The URL as libpq reads it. The error never repeats the URL, which may hold a password."""
    render = getattr(url, "render_as_string", None)  # SQLAlchemy's URL masks itself in str()
    text = render(hide_password=False) if render else url
    if isinstance(text, str):
        text = text.strip()
        if scheme := _POSTGRES_SCHEME.match(text):
            # asyncpg calls libpq's sslmode "ssl".
            rest = re.sub(r"([?&])ssl=(?!true)", r"\1sslmode=", text[scheme.end() :])
            return f"postgresql://{rest}"
        if _LIBPQ_KEYWORDS.match(text):
            return text
    raise ValueError("must be a Postgres URL, such as postgresql://user:password@host:5432/name")


def is_redis(url: object) -> bool:
    return isinstance(url, str) and url.startswith(_REDIS_SCHEMES)


def as_redis_url(url: object) -> str:
    if not is_redis(url):
        raise ValueError(
            "must be a Redis URL as Celery writes it: "
            "redis://, rediss://, redis+socket:// or sentinel://"
        )
    return str(url)
