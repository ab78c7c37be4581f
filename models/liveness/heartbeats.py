"""Until when each long attempt is known to be alive.

They are kept apart from the operation's row. A body that runs above `read committed` could not
write its receipt to a row that had changed since its transaction began.
"""

from datetime import datetime

from sqlalchemy import Column, DateTime, Table, Text

from ..operations import IS_CLAIMED_BY
from ..postgres.metadata import metadata
from ..postgres.statement import NOW, Executor, Statement, after

heartbeats = Table(
    "heartbeats",
    metadata,
    Column("claim", Text(collation="C"), primary_key=True),
    Column("alive_until", DateTime(timezone=True), nullable=False),
)

# Of an operation `o`. Its claim counts as its first heartbeat.
IS_SILENT = f"""(o.alive_until < {NOW} AND NOT EXISTS (
    SELECT FROM {{schema}}.heartbeats h WHERE h.claim = o.claim AND h.alive_until >= {NOW} OFFSET 0
))"""

_BEAT = Statement(f"""
    WITH held AS (
        SELECT key, claim FROM {{schema}}.operations WHERE {IS_CLAIMED_BY}
    ), beaten AS (
        INSERT INTO {{schema}}.heartbeats
        SELECT DISTINCT claim, {after("%(ttl)s::float8")} FROM held ORDER BY claim
        ON CONFLICT (claim) DO UPDATE SET alive_until = excluded.alive_until
    ), cleared AS (
        DELETE FROM {{schema}}.heartbeats WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {{schema}}.heartbeats
            WHERE alive_until < {NOW} AND claim NOT IN (SELECT claim FROM held)
            FOR UPDATE SKIP LOCKED
        ))
    )
    SELECT key, claim FROM held
""")
_SILENT = Statement(f"""
    SELECT key, claim, {NOW} FROM {{schema}}.operations o
    WHERE state = 'running' AND parent IS NULL AND {IS_SILENT}
    ORDER BY id LIMIT %(limit)s::int FOR SHARE SKIP LOCKED
""")


def beat(executor: Executor, tokens: list[str], ttl: float) -> list[tuple[str, str]]:
    """The keys that these tokens still hold, each with the token of its claim."""
    return [(key, token) for key, token in executor.run(_BEAT, tokens=tokens, ttl=ttl)]


def silent_attempts(executor: Executor, limit: int) -> list[tuple[str, str, datetime]]:
    """Key, token and the time now, for attempts whose heartbeat is overdue."""
    return [(key, token, now) for key, token, now in executor.run(_SILENT, limit=limit)]
