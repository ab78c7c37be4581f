"""What the event log does not say about attempts: tracebacks, and the answers of `reconcile`.

A plain success, or a workflow that waits for a signal or a time, has no row here.
"""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Boolean, Column, DateTime, Integer, Table, Text

from .postgres.metadata import metadata
from .postgres.statement import Executor, Statement

TRACEBACKS_KEPT = 20  # the latest; and the first, which often has the cause

attempt_endings = Table(
    "attempt_endings",
    metadata,
    Column("key", Text(collation="C"), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("is_reconcile", Boolean, primary_key=True),  # a question about that attempt
    Column("ending", Text, primary_key=True),
    Column("worker", Text),  # these two only for a question: an attempt's are in its event
    Column("started_at", DateTime(timezone=True)),
    Column("ended_at", DateTime(timezone=True), nullable=False),
    Column("error", Text),
    Column("traceback", Text),
    Column("claim", Text),
)


class Noted(NamedTuple):
    attempt: int
    ending: str
    error: str | None = None
    traceback: str | None = None
    claim: str | None = None
    is_reconcile: bool = False
    worker: str | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None  # Postgres sets it


class Logged(NamedTuple):
    """An event of an attempt."""

    attempt: int
    type: str
    at: datetime
    worker: str | None
    error: str | None
    is_late: bool
    is_suspension: bool


# The lock orders it with `forget` and `prune`: an attempt that was given up may end after those.
_NOTE = Statement(f"""
    WITH whole AS (
        SELECT FROM {{schema}}.operations WHERE arguments IS NOT NULL AND key = (
            SELECT coalesce(parent, key) FROM {{schema}}.operations WHERE key = %(key)s::text
        ) FOR KEY SHARE
    ), trimmed AS (
        UPDATE {{schema}}.attempt_endings SET traceback = NULL
        WHERE key = %(key)s::text AND traceback IS NOT NULL
            AND attempt BETWEEN 2 AND %(attempt)s::int - {TRACEBACKS_KEPT}
    )
    INSERT INTO {{schema}}.attempt_endings AS known
        (key, attempt, is_reconcile, ending, worker, started_at, error, traceback, claim)
    SELECT %(key)s::text, %(attempt)s::int, %(is_reconcile)s::bool, %(ending)s::text,
        %(worker)s::text, %(started_at)s::text::timestamptz, %(error)s::text, %(traceback)s::text,
        %(claim)s::text
    FROM whole ON CONFLICT (key, attempt, is_reconcile, ending) DO UPDATE SET
        worker = excluded.worker, started_at = excluded.started_at, ended_at = excluded.ended_at,
        error = excluded.error, traceback = excluded.traceback
    WHERE known.is_reconcile OR known.traceback IS NULL
""")
_NOTED = Statement(f"""
    SELECT {", ".join(Noted._fields)} FROM {{schema}}.attempt_endings
    WHERE key = %(key)s::text AND attempt >= %(first)s::int ORDER BY attempt, ended_at
""")
_LOST_IN = Statement("""
    SELECT attempt FROM {schema}.attempt_endings
    WHERE key = %(key)s::text AND ending = 'lost' AND split_part(claim, '.', 1) = %(token)s::text
""")
_LOGGED = Statement("""
    WITH of_key AS MATERIALIZED (
        SELECT position, type, at, data FROM {schema}.events
        WHERE key = %(key)s::text AND starts_with(type, 'operation.') AND data ? 'attempt'
    )
    SELECT (data ->> 'attempt')::int, substr(type, length('operation.') + 1), at,
        data ->> 'worker', data ->> 'error', data ? 'late', data ? 'waits_for'
    FROM of_key WHERE (data ->> 'attempt')::int >= %(first)s::int ORDER BY position
""")


def note(executor: Executor, key: str, it: Noted) -> None:
    """Of equal answers of `reconcile` about one attempt, the latest is kept."""
    fields = {**it._asdict(), "started_at": it.started_at and it.started_at.isoformat()}
    del fields["ended_at"]
    executor.run(_NOTE, key=key, **fields)


def noted(executor: Executor, key: str, first: int) -> list[Noted]:
    return [Noted(*row) for row in executor.run(_NOTED, key=key, first=first)]


def lost_in(executor: Executor, key: str, request_token: str) -> list[int]:
    """Attempts that have said themselves that they were stopped."""
    return [number for (number,) in executor.run(_LOST_IN, key=key, token=request_token)]


def logged(executor: Executor, key: str, first: int) -> list[Logged]:
    return [Logged(*row) for row in executor.run(_LOGGED, key=key, first=first)]
