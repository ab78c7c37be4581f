"""How long each task's jobs have lately taken, as some worker has seen it."""

import json
from collections.abc import Mapping

from sqlalchemy import Column, DateTime, Double, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import NEED_NOT_BE_DURABLE, NOW, Executor, Statement, after

paces = Table(
    "paces",
    metadata,
    Column("task", Text(collation="C"), primary_key=True),
    Column("seconds", Double, nullable=False),
    Column("seen_at", DateTime(timezone=True), nullable=False),
)

_REPORT = Statement(f"""
    INSERT INTO {{schema}}.paces
    SELECT key, value::float8, {NOW} FROM jsonb_each_text(%(seconds)s::text::jsonb)
    WHERE {NEED_NOT_BE_DURABLE} ORDER BY key
    ON CONFLICT (task) DO UPDATE SET seconds = excluded.seconds, seen_at = excluded.seen_at
""")
_READ = Statement(f"""
    SELECT (
        SELECT jsonb_object_agg(task, seconds)::text FROM {{schema}}.paces
        WHERE seen_at > {after("-%(lasts)s::float8")}
    ) WHERE NOT EXISTS (
        SELECT FROM {{schema}}.turns
        WHERE chore = 'without packs' AND taken_at > {after("-%(ttl)s::float8")}
    )
""")


def report(executor: Executor, seconds: Mapping[str, float]) -> None:
    executor.run(_REPORT, seconds=json.dumps(seconds))


def read(executor: Executor, lasts: float, ttl: float) -> dict[str, float] | None:
    """None while a worker lives that cannot open a pack."""
    rows = executor.run(_READ, lasts=lasts, ttl=ttl)
    return json.loads(rows[0][0] or "{}") if rows else None
