"""A workflow's sleeps and signals. A signal shares its row with its time-out, so one wins."""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import Boolean, Column, DateTime, Table, Text

from .operations import has_state
from .payload import Payload
from .postgres.metadata import metadata
from .postgres.statement import NOW, WAKE_RELAYS, Executor, Statement, after
from .slices import SMALL_BYTES
from .states import State

waits = Table(
    "waits",
    metadata,
    Column("key", Text(collation="C"), primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("name", Text(collation="C"), primary_key=True),
    Column("begun_at", DateTime(timezone=True)),
    Column("wakes_at", DateTime(timezone=True)),
    Column("ran_out", Boolean, nullable=False),
    Column("signalled_at", DateTime(timezone=True)),
    Column("signalled_by", Text),
    Column("data_type", Text),
    Column("data", Text),
)


class Kind(StrEnum):
    SLEEP = "sleep"
    SIGNAL = "signal"


class Wait(NamedTuple):
    kind: str
    name: str
    begun_at: datetime | None  # None for a signal that came early
    wakes_at: datetime | None  # None if it has no time-out
    ran_out: bool  # the body has been told that its time is up
    signalled_at: datetime | None
    signalled_by: str | None
    data_type: str | None
    data: str | None  # in a list, None if it is large

    @property
    def is_over(self) -> bool:
        return self.begun_at is not None and (self.ran_out or self.signalled_at is not None)


_COLUMNS = ", ".join(Wait._fields)
_SMALL = f"CASE WHEN octet_length(data) <= {SMALL_BYTES} THEN data END"
_OF_KEY = Statement(f"""
    SELECT {", ".join(Wait._fields[:-1])}, {_SMALL} FROM {{schema}}.waits
    WHERE key = %(key)s::text ORDER BY coalesce(begun_at, signalled_at)
""")
_UNDER_CLAIM = Statement(f"""
    SELECT EXISTS (SELECT FROM {{schema}}.operations WHERE parent = %(key)s::text),
        {", ".join(Wait._fields[:-1])}, {_SMALL}
    FROM (
        SELECT FROM {{schema}}.operations WHERE key = %(key)s::text AND claim = %(token)s::text
    ) claimed LEFT JOIN {{schema}}.waits w ON w.key = %(key)s::text
""")
_OF_SIGNALS = f"key = %(key)s::text AND kind = '{Kind.SIGNAL}'"
_DATA = Statement(
    f"SELECT data FROM {{schema}}.waits WHERE {_OF_SIGNALS} AND name = %(name)s::text"
)
_ANY_HAS_COME = Statement(f"""
    SELECT 1 FROM {{schema}}.waits
    WHERE {_OF_SIGNALS} AND name = ANY(%(names)s::text[]) AND signalled_at IS NOT NULL LIMIT 1
""")

_WAKES_AT = "CASE WHEN w.begun_at IS NULL THEN excluded.wakes_at ELSE w.wakes_at END"
_REACH = Statement(f"""
    WITH parent AS (
        SELECT key, coalesce(%(until)s::timestamptz, {after("%(seconds)s::float8")}) AS wakes_at
        FROM {{schema}}.operations o
        WHERE key = %(key)s::text AND claim = %(token)s::text AND {has_state(State.RUNNING)}
            AND undoing IS NULL AND NOT cancel_requested
        FOR SHARE
    )
    INSERT INTO {{schema}}.waits AS w (key, kind, name, begun_at, wakes_at, ran_out)
    SELECT key, %(kind)s::text, %(name)s::text, {NOW}, wakes_at, (wakes_at <= {NOW}) IS TRUE
    FROM parent
    ON CONFLICT (key, kind, name) DO UPDATE SET
        begun_at = coalesce(w.begun_at, {NOW}), wakes_at = {_WAKES_AT},
        ran_out = w.ran_out OR w.signalled_at IS NULL AND ({_WAKES_AT} <= {NOW}) IS TRUE
    RETURNING {_COLUMNS}
""")

_SIGNAL = Statement(f"""
    SELECT outcome, CASE WHEN outcome = 'woke' THEN {WAKE_RELAYS}::text END
    FROM {{schema}}.deliver_signal(
        %(key)s::text, %(name)s::text, %(data_type)s::text, %(data)s::text, %(by)s::text
    ) outcome
""")

# Parts of the statements that erase and drop operations. A name stays, so a repeat is known.
ERASE_SIGNALS = """
    UPDATE {schema}.waits SET data_type = NULL, data = NULL
    WHERE key = ANY(%(keys)s::text[]) AND data IS NOT NULL
"""
DELETE_WAITS = "DELETE FROM {schema}.waits WHERE key = ANY(%(keys)s::text[])"


def of(executor: Executor, key: str) -> list[Wait]:
    return [Wait(*row) for row in executor.run(_OF_KEY, key=key)]


def under_claim(executor: Executor, key: str, token: str) -> tuple[bool, list[Wait]] | None:
    """Whether it has steps, and its waits. None unless it has that claim."""
    rows = executor.run(_UNDER_CLAIM, key=key, token=token)
    return (rows[0][0], [Wait(*row[1:]) for row in rows if row[1]]) if rows else None


def data_of(executor: Executor, key: str, name: str) -> str | None:
    return next((data for (data,) in executor.run(_DATA, key=key, name=name)), None)


def any_has_come(executor: Executor, key: str, names: list[str]) -> bool:
    return bool(executor.run(_ANY_HAS_COME, key=key, names=names))


def reach(
    executor: Executor, key: str, token: str, kind: Kind, name: str, end: float | datetime | None
) -> Wait | None:
    """Begins the wait, or looks at it again. None if that claim no longer lets the body go on."""
    until, seconds = (end, None) if isinstance(end, datetime) else (None, end)
    rows = executor.run(
        _REACH, key=key, token=token, kind=str(kind), name=name, until=until, seconds=seconds
    )
    return Wait(*rows[0]) if rows else None


def signal(executor: Executor, key: str, name: str, data: Payload, by: str | None) -> str:
    """woke, kept, repeated, late, undoing, not_found, no_workflow, or the state it has ended in."""
    rows = executor.run(
        _SIGNAL, key=key, name=name, data_type=data.content_type, data=data.text, by=by
    )
    return str(rows[0][0])
