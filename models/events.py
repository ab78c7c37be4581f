"""The event log.

A sequence hands out numbers before commits, so a reader that follows one skips whatever commits
late. An event therefore arrives with a provisional position, far above every cursor, and gets its
real one from `number`, which sees committed events only.
"""

import json
from collections.abc import Mapping
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, DateTime, Index, Table, Text, text
from sqlalchemy.dialects.postgresql import JSONB

from .postgres.metadata import metadata
from .postgres.statement import Executor, Row, Statement

PROVISIONAL = 2**62

events = Table(
    "events",
    metadata,
    Column("position", BigInteger, primary_key=True),
    Column("type", Text, nullable=False),
    Column("key", Text(collation="C"), nullable=False),
    Column("at", DateTime(timezone=True), nullable=False),
    Column("data", JSONB, nullable=False),
    Index("events_by_key", "key"),
    Index("events_late_results", "at", postgresql_where=text("type = 'operation.late_result'")),
)

# The highest cursor ever given. Unlike a sequence it is replicated, and unlike an event it stays.
last_cursor = Table(
    "last_cursor",
    metadata,
    Column("only_row", Boolean, primary_key=True),
    Column("position", BigInteger, nullable=False),
)

EVENT = "position, type, key, at, data::text"

_APPEND = Statement("""
    INSERT INTO {schema}.events (type, key, data)
    VALUES (%(type)s::text, %(key)s::text, %(data)s::text::jsonb)
""")
_NUMBER = Statement("SELECT {schema}.number_events(%(limit)s::int)")
_LATEST = Statement(
    f"SELECT coalesce(max(position), 0) FROM {{schema}}.events WHERE position < {PROVISIONAL}"
)
_AFTER = Statement(f"""
    SELECT {EVENT} FROM {{schema}}.events
    WHERE position > %(cursor)s::bigint AND position < {PROVISIONAL}
    ORDER BY position LIMIT %(limit)s::int
""")
_OF_KEY_AFTER = Statement(f"""
    WITH of_key AS MATERIALIZED (SELECT * FROM {{schema}}.events WHERE key = %(key)s::text)
    SELECT {EVENT} FROM of_key WHERE position > %(cursor)s::bigint AND position < {PROVISIONAL}
    ORDER BY position LIMIT %(limit)s::int
""")
_OF_TYPE_BETWEEN = Statement(f"""
    SELECT {EVENT} FROM {{schema}}.events
    WHERE position > %(cursor)s::bigint AND position <= %(end)s::bigint AND type = %(type)s::text
    ORDER BY position
""")
_END_OF_STRETCH = Statement(f"""
    SELECT max(position) FROM (
        SELECT position FROM {{schema}}.events
        WHERE position > %(cursor)s::bigint AND position < {PROVISIONAL}
        ORDER BY position LIMIT %(limit)s::int
    ) stretch
""")


def append(executor: Executor, type_: str, key: str, data: Mapping[str, Any]) -> None:
    executor.run(_APPEND, type=type_, key=key, data=json.dumps(data))


def number(executor: Executor, limit: int) -> int:
    """Gives cursors to the oldest events that have none. Returns how many."""
    return int(executor.run(_NUMBER, limit=limit)[0][0])


def latest_cursor(executor: Executor) -> int:
    return int(executor.run(_LATEST)[0][0])


def after(executor: Executor, cursor: int, limit: int, key: str | None = None) -> list[Row]:
    if key is None:
        return executor.run(_AFTER, cursor=cursor, limit=limit)
    return executor.run(_OF_KEY_AFTER, cursor=cursor, limit=limit, key=key)


def of_type(executor: Executor, type_: str, cursor: int, limit: int) -> tuple[list[Row], int]:
    """Those of one type among the next `limit` events, and the cursor that the search reached."""
    end = executor.run(_END_OF_STRETCH, cursor=cursor, limit=limit)[0][0] or cursor
    return executor.run(_OF_TYPE_BETWEEN, type=type_, cursor=cursor, end=end), end
