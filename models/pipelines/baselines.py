"""Which attempt has the baseline of each base commit and set-up. The results are its evidence."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Column, DateTime, Integer, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import NOW, Executor, Statement
from .evidence import EvidenceRecord

baselines = Table(
    "baselines",
    metadata,
    Column("key", Text(collation="C"), primary_key=True),
    Column("run_id", Text(collation="C"), nullable=False),
    Column("round", Integer, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("begun_at", DateTime(timezone=True), nullable=False),
)


class Owner(NamedTuple):
    run_id: str
    round: int
    attempt: int


class Baseline(NamedTuple):
    begun_at: datetime
    owner: Owner
    is_running: bool
    evidence: EvidenceRecord | None


# What a set-up installs changes, though its commands do not.
_IS_OLD = f"begun_at < {NOW} - interval '1 day'"
_READ = Statement(f"""
    SELECT b.begun_at, b.run_id, b.round, b.attempt, EXISTS (
        SELECT FROM {{schema}}.operations o
        WHERE o.key = 'run:' || b.run_id || ':' || b.round || ':baseline'
            AND o.attempt = b.attempt AND o.state IS NOT DISTINCT FROM 'running'
    ), {", ".join(f"e.{name}" for name in EvidenceRecord._fields)}
    FROM {{schema}}.baselines b LEFT JOIN {{schema}}.evidence e
        ON (e.run_id, e.round, e.step, e.attempt) = (b.run_id, b.round, 'baseline', b.attempt)
    WHERE b.key = %(key)s::text AND NOT {_IS_OLD}
""")
_DROP_OLD = Statement(f"""
    DELETE FROM {{schema}}.baselines
    WHERE key IN (SELECT key FROM {{schema}}.baselines WHERE {_IS_OLD} FOR UPDATE SKIP LOCKED)
""")
_TAKE = Statement(f"""
    INSERT INTO {{schema}}.baselines AS b (key, run_id, round, attempt)
    VALUES (%(key)s::text, %(run_id)s::text, %(round)s::int, %(attempt)s::int)
    ON CONFLICT (key) DO UPDATE SET run_id = excluded.run_id, round = excluded.round,
        attempt = excluded.attempt, begun_at = {NOW}
    WHERE b.begun_at = %(seen)s::timestamptz RETURNING 1
""")


def read(executor: Executor, key: str) -> Baseline | None:
    for begun_at, run_id, round_, attempt, is_running, *found in executor.run(_READ, key=key):
        evidence = None if found[0] is None else EvidenceRecord(*found)
        return Baseline(begun_at, Owner(run_id, round_, attempt), is_running, evidence)
    return None


def take(executor: Executor, key: str, seen: Baseline | None, owner: Owner) -> bool:
    """False if another attempt has taken it since it was seen."""
    executor.run(_DROP_OLD)
    return bool(executor.run(_TAKE, key=key, seen=seen and seen.begun_at, **owner._asdict()))
