"""How far `prune` has read the event log, and the events that it had to leave behind.

One that `waits_for` unfinished work is not looked at again until a later event of that work has
been deleted. Any other is looked at by every prune.
"""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, Index, Table, Text, text

from ..events import PROVISIONAL
from ..postgres.metadata import metadata
from ..postgres.statement import Executor, Statement, opaque

prune_cursor = Table(
    "prune_cursor",
    metadata,
    Column("only_row", Boolean, primary_key=True),
    Column("position", BigInteger, nullable=False),
)
spared_events = Table(
    "spared_events",
    metadata,
    Column("position", BigInteger, primary_key=True),
    Column("waits_for", Text(collation="C")),
    Index("spared_events_by_owner", "waits_for", postgresql_where=text("waits_for IS NOT NULL")),
    Index(
        "spared_events_to_revisit",
        text("(position + 0)"),
        postgresql_where=text("waits_for IS NULL"),
    ),
)

_OWNER = "coalesce((SELECT parent FROM {schema}.operations o WHERE o.key = e.key), e.key)"
_ENTRY = f"e.at < %(cutoff)s::timestamptz, {_OWNER}"
_POSITIONS = opaque("positions", "bigint[]")

_LOCK = Statement("""
    INSERT INTO {schema}.prune_cursor AS c (position) VALUES (0)
    ON CONFLICT (only_row) DO UPDATE SET position = c.position RETURNING position
""")
_ADVANCE = Statement(
    "UPDATE {schema}.prune_cursor SET position = %(position)s::bigint WHERE only_row"
)
_UNREAD = Statement(f"""
    SELECT position, {_ENTRY} FROM {{schema}}.events e
    WHERE position > %(cursor)s::bigint AND position < {PROVISIONAL}
    ORDER BY position LIMIT %(limit)s::int
""")
# A worker of 0.1.0 deletes events without a word here.
_TO_REVISIT = Statement(f"""
    SELECT spared.position, {_ENTRY} FROM (
        SELECT position FROM {{schema}}.spared_events
        WHERE waits_for IS NULL AND position + 0 > %(cursor)s::bigint
        ORDER BY position + 0 LIMIT %(limit)s::int
    ) spared LEFT JOIN LATERAL (
        SELECT at, key FROM {{schema}}.events WHERE position = spared.position OFFSET 0
    ) e ON true ORDER BY 1
""")
# It waits only where a later event is sure to come, or is still in the log.
_SPARE = Statement(f"""
    INSERT INTO {{schema}}.spared_events AS s
    SELECT position, CASE WHEN (
        SELECT o.state IN ('pending', 'awaiting_review', 'running', 'outcome_unknown') OR (
            o.updated_at > e.at AND o.updated_at >= %(cutoff)s::timestamptz
            AND o.arguments IS NOT NULL
        ) FROM {{schema}}.operations o WHERE o.key = owner
    ) OR (
        SELECT t.state IN ('open', 'running', 'awaiting_review')
        FROM {{schema}}.todos t WHERE t.key = owner
    ) THEN owner END
    FROM (
        SELECT position, at, {_OWNER} AS owner FROM {{schema}}.events e
        WHERE position = ANY({_POSITIONS}) OFFSET 0
    ) e
    ON CONFLICT (position) DO UPDATE SET waits_for = excluded.waits_for
    WHERE s.waits_for IS DISTINCT FROM excluded.waits_for
""")
_FORGET = Statement(f"DELETE FROM {{schema}}.spared_events WHERE position = ANY({_POSITIONS})")
_RELEASE = Statement(f"""
    WITH released AS (
        UPDATE {{schema}}.spared_events SET waits_for = NULL
        WHERE waits_for = ANY({opaque("owners", "text[]")}) AND waits_for IS NOT NULL RETURNING 1
    ) SELECT count(*) FROM released
""")


class Entry(NamedTuple):
    position: int
    is_old: bool | None  # None if the event is gone
    owner: str  # the event's key; for a step, its parent's


def lock(executor: Executor) -> int:
    """One batch of `prune` runs at a time. Returns the position up to which the log was read."""
    return int(executor.run(_LOCK)[0][0])


def advance(executor: Executor, position: int) -> None:
    executor.run(_ADVANCE, position=position)


def unread(executor: Executor, cursor: int, cutoff: datetime, limit: int) -> list[Entry]:
    return [Entry(*row) for row in executor.run(_UNREAD, cursor=cursor, cutoff=cutoff, limit=limit)]


def to_revisit(executor: Executor, cursor: int, cutoff: datetime, limit: int) -> list[Entry]:
    rows = executor.run(_TO_REVISIT, cursor=cursor, cutoff=cutoff, limit=limit)
    return [Entry(*row) for row in rows]


def note(executor: Executor, entries: list[Entry], deleted: set[int], cutoff: datetime) -> int:
    """What became of these events. Returns how many others are now to be looked at again."""
    gone = [it.position for it in entries if it.position in deleted or it.is_old is None]
    executor.run(_FORGET, positions=gone)
    if len(gone) < len(entries):
        executor.run(_SPARE, positions=[it.position for it in entries], cutoff=cutoff)
    owners = {it.owner for it in entries if it.position in deleted}
    return int(executor.run(_RELEASE, owners=list(owners))[0][0])
