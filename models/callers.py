"""Which operation a Celery task id stands for. The table has those that were not its first."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Boolean, Column, DateTime, Index, Table, Text

from .operations import CONCLUDED, IS_FOUND_BY_TASK_ID
from .outbox import KEPT
from .postgres.metadata import metadata
from .postgres.statement import NOW, Executor, Statement, after, opaque

duplicates = Table(
    "duplicates",
    metadata,
    Column("task_id", Text(collation="C"), primary_key=True),
    Column("key", Text(collation="C"), nullable=False),
    Column("conflicts", Boolean, nullable=False),  # it is another call than the first
    Column("followers", Text),  # a digest of its message, if something follows it
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("is_casualty", Boolean, nullable=False),  # a later step of a canvas, which did not run
    Index("duplicates_by_key", "key"),
)


class Caller(NamedTuple):
    task_id: str
    key: str
    conflicts: bool
    is_casualty: bool = False


# Part of the statements that erase or drop operations.
DELETE_DUPLICATES = "DELETE FROM {schema}.duplicates WHERE key = ANY(%(keys)s::text[])"

# The lock keeps `prune` away until the duplicate's message is there to do so.
_ADD_DUPLICATE = Statement(f"""
    WITH first AS (SELECT key FROM {{schema}}.operations WHERE key = %(key)s::text FOR KEY SHARE),
    added AS (
        INSERT INTO {{schema}}.duplicates AS d (task_id, key, conflicts, followers, created_at)
        SELECT %(task_id)s::text, key, %(conflicts)s::bool, %(followers)s::text, {NOW} FROM first
        ON CONFLICT (task_id) DO UPDATE SET key = excluded.key, conflicts = excluded.conflicts,
            followers = excluded.followers, created_at = excluded.created_at, is_casualty = false
        WHERE d.is_casualty OR (d.key, d.conflicts, d.followers)
            IS DISTINCT FROM (excluded.key, excluded.conflicts, excluded.followers)
        RETURNING 1
    )
    SELECT EXISTS (SELECT FROM added) FROM first
""")

# If such a step does run after all, its own operation is newer, and speaks for it.
_ADD_CASUALTIES = Statement(f"""
    INSERT INTO {{schema}}.duplicates (task_id, key, conflicts, is_casualty, created_at)
    SELECT given.id, key, %(conflicts)s::bool, true,
        CASE WHEN state = 'succeeded' THEN created_at ELSE {NOW} END
    FROM {{schema}}.operations, unnest(%(task_ids)s::text[]) given(id) WHERE key = %(key)s::text
    ON CONFLICT DO NOTHING
""")

_IS_EQUAL = Statement("""
    SELECT 1 FROM {schema}.duplicates
    WHERE task_id = %(task_id)s::text AND key = %(key)s::text AND NOT (conflicts OR is_casualty)
""")

# Without a key of its own, an operation has its first caller's id as its key.
_WITH_OUTCOME = Statement(f"""
    SELECT given.id, found.key, found.conflicts, found.is_casualty
    FROM unnest({opaque("task_ids", "text[]")}) given(id), LATERAL (
        SELECT * FROM (
            SELECT key, conflicts, is_casualty, created_at FROM {{schema}}.duplicates
            WHERE task_id = given.id
            UNION ALL SELECT key, false, false, created_at FROM {{schema}}.operations
            WHERE key = given.id AND task_id = given.id AND parent IS NULL
            UNION ALL SELECT key, false, false, created_at FROM {{schema}}.operations
            WHERE task_id = given.id AND {IS_FOUND_BY_TASK_ID}
        ) callers ORDER BY created_at DESC LIMIT 1
    ) found
    WHERE (
        SELECT found.created_at >= o.created_at AND (found.conflicts OR {CONCLUDED}) AND (
            greatest(o.updated_at, found.created_at) < {after("-%(patience)s::float8")}
            OR NOT EXISTS (
                SELECT FROM {{schema}}.outbox m
                WHERE m.key = o.key AND m.task_id = given.id AND m.state IS DISTINCT FROM {KEPT}
            )
        ) FROM {{schema}}.operations o WHERE o.key = found.key
    )
""")


def add_duplicate(executor: Executor, caller: Caller, followers: str | None) -> bool | None:
    """False if this very call is known already, and None if the operation has been dropped."""
    task_id, key, conflicts, _ = caller
    rows = executor.run(
        _ADD_DUPLICATE, task_id=task_id, key=key, conflicts=conflicts, followers=followers
    )
    return bool(rows[0][0]) if rows else None


def add_casualties(
    executor: Executor, key: str, task_ids: Sequence[str], *, conflicts: bool = False
) -> None:
    """`key` is the operation that failed before them, the one that reports their failure, or the
    one with which the step before them conflicts.
    """
    if task_ids:
        executor.run(_ADD_CASUALTIES, key=key, task_ids=sorted(task_ids), conflicts=conflicts)


def is_equal(executor: Executor, key: str, task_id: str) -> bool:
    """Whether its sender found this duplicate equal to the first call."""
    return bool(executor.run(_IS_EQUAL, key=key, task_id=task_id))


def with_outcome(executor: Executor, task_ids: Sequence[str], patience: float) -> list[Caller]:
    """Those whose outcome is known, and whom a worker has answered or was given time to."""
    rows = executor.run(_WITH_OUTCOME, task_ids=list(task_ids), patience=patience)
    return [Caller(*row) for row in rows]
