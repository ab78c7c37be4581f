"""Reviews and their tokens. Each change appends its own event."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Column, DateTime, ForeignKeyConstraint, Index, Integer, Table, Text, text

from .postgres.metadata import metadata
from .postgres.statement import NOW, Executor, Row, Statement, after

reviews = Table(
    "reviews",
    metadata,
    Column("key", Text(collation="C"), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("decided_by", Text),
    Column("reason", Text),
    Column("opened_at", DateTime(timezone=True), nullable=False),
    Column("expires_at", DateTime(timezone=True)),
    Column("decided_at", DateTime(timezone=True)),
    Index("reviews_one_open", "key", unique=True, postgresql_where=text("state = 'open'")),
    Index("reviews_in_order", "opened_at"),
)

review_tokens = Table(
    "review_tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("key", Text(collation="C"), nullable=False),
    Column("version", Integer, nullable=False),
    Column("decision", Text, nullable=False),
    ForeignKeyConstraint(
        ["key", "version"], [reviews.c.key, reviews.c.version], ondelete="CASCADE"
    ),
    Index("review_tokens_by_review", "key", "version"),
)


class ReviewRecord(NamedTuple):
    key: str
    version: int
    kind: str
    state: str
    subject: str
    decided_by: str | None
    reason: str | None
    opened_at: datetime
    expires_at: datetime | None
    decided_at: datetime | None
    is_overdue: bool


_RECORD = f"""{", ".join(ReviewRecord._fields[:-1])},
    coalesce(state = 'open' AND expires_at <= {NOW}, false)"""
_VERSION = "key = %(key)s::text AND version = %(version)s::int"


def _logged(change: str) -> Statement:
    return Statement(f"""
        WITH changed AS ({change} RETURNING *), logged AS (
            INSERT INTO {{schema}}.events (type, key, data)
            SELECT 'review.' || state, key, jsonb_strip_nulls(jsonb_build_object(
                'version', version, 'kind', kind, 'by', decided_by, 'reason', reason
            )) FROM changed
        )
        SELECT {_RECORD} FROM changed
    """)


_OPEN = _logged(f"""
    INSERT INTO {{schema}}.reviews (key, version, kind, state, subject, expires_at)
    SELECT %(key)s::text, coalesce(max(version), 0) + 1, %(kind)s::text, 'open', %(subject)s::text,
        {after("%(timeout)s::float8")}
    FROM {{schema}}.reviews WHERE key = %(key)s::text
    ON CONFLICT DO NOTHING
""")
_CLOSE = _logged(f"""
    UPDATE {{schema}}.reviews SET state = %(state)s::text, decided_by = %(by)s::text,
        reason = %(reason)s::text, decided_at = {NOW}
    WHERE {_VERSION} AND state = 'open'
""")
_REOPEN = _logged(f"""
    UPDATE {{schema}}.reviews r SET state = 'open', decided_by = NULL, decided_at = NULL,
        reason = %(reason)s::text, opened_at = {NOW}, expires_at = {NOW} + (expires_at - opened_at)
    WHERE {_VERSION} AND state = 'approved' AND NOT EXISTS (
        SELECT FROM {{schema}}.reviews later WHERE later.key = r.key AND later.version > r.version
    )
""")
_READ = Statement(f"SELECT {_RECORD} FROM {{schema}}.reviews WHERE {_VERSION}")
_HISTORY = Statement(
    f"SELECT {_RECORD} FROM {{schema}}.reviews WHERE key = %(key)s::text ORDER BY version"
)
_OVERDUE = Statement(f"""
    SELECT {_RECORD.replace("subject", "''")}
    FROM {{schema}}.reviews WHERE state = 'open' AND expires_at <= {NOW}
    ORDER BY expires_at LIMIT %(limit)s::int
""")
_ADD_TOKENS = Statement("""
    INSERT INTO {schema}.review_tokens VALUES
        (%(approve)s::text, %(key)s::text, %(version)s::int, 'approved'),
        (%(deny)s::text, %(key)s::text, %(version)s::int, 'denied')
""")
_TOKEN = Statement(
    "SELECT key, version, decision FROM {schema}.review_tokens WHERE digest = %(digest)s::text"
)


def _one(rows: list[Row]) -> ReviewRecord | None:
    return ReviewRecord(*rows[0]) if rows else None


def open_next(
    executor: Executor, key: str, kind: str, subject: str, timeout: float | None
) -> ReviewRecord | None:
    """None if the key has an open review already."""
    return _one(executor.run(_OPEN, key=key, kind=kind, subject=subject, timeout=timeout))


def close(
    executor: Executor, key: str, version: int, state: str, by: str | None, reason: str | None
) -> ReviewRecord | None:
    return _one(executor.run(_CLOSE, key=key, version=version, state=state, by=by, reason=reason))


def reopen(executor: Executor, key: str, version: int, reason: str) -> ReviewRecord | None:
    """For approved work that could not start. Its tokens decide again, and its time starts anew."""
    return _one(executor.run(_REOPEN, key=key, version=version, reason=reason))


def read(executor: Executor, key: str, version: int) -> ReviewRecord | None:
    return _one(executor.run(_READ, key=key, version=version))


def history(executor: Executor, key: str) -> list[ReviewRecord]:
    return [ReviewRecord(*row) for row in executor.run(_HISTORY, key=key)]


def overdue(executor: Executor, limit: int) -> list[ReviewRecord]:
    return [ReviewRecord(*row) for row in executor.run(_OVERDUE, limit=limit)]


def add_tokens(executor: Executor, key: str, version: int, approve: str, deny: str) -> None:
    executor.run(_ADD_TOKENS, key=key, version=version, approve=approve, deny=deny)


def find_token(executor: Executor, digest: str) -> tuple[str, int, str] | None:
    """The key, version and decision that a token stands for."""
    rows = executor.run(_TOKEN, digest=digest)
    return (rows[0][0], rows[0][1], rows[0][2]) if rows else None
