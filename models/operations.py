"""The operations table: what it holds, and how it is read."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Index,
    Integer,
    Table,
    Text,
    text,
)

from .postgres.metadata import metadata
from .postgres.statement import NOW, Executor, Row, Statement, readable_time
from .states import LIVE_STATES, State

_Name = Text(collation="C")
_Time = DateTime(timezone=True)

operations = Table(
    "operations",
    metadata,
    Column("id", BigInteger, nullable=False),
    Column("key", _Name, primary_key=True),
    Column("task", _Name, nullable=False),
    Column("task_id", Text, nullable=False),
    Column("parent", _Name),
    Column("fingerprint", Text),
    Column("state", _Name, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("retries", Integer, nullable=False),
    Column("generation", Integer, nullable=False),
    Column("claim", Text),
    Column("policy", Text),
    Column("maybe_applied", Boolean, nullable=False),
    Column("in_doubt", Boolean, nullable=False),
    Column("cancel_requested", Boolean, nullable=False),
    Column("overruled", Boolean, nullable=False),
    Column("has_waiters", Boolean, nullable=False),
    Column("lane", _Name),  # the concurrency key
    Column("lane_limit", Integer),  # its task's concurrency_limit when it was last parked
    Column("slot", Integer),  # its seat under that key, while it runs
    Column("due_at", _Time),
    Column("alive_until", _Time),
    Column("window_from", _Time),
    Column("unknown_since", _Time),
    Column("arguments_type", Text),
    Column("arguments", Text),
    Column("result_type", Text),
    Column("result", Text),
    Column("error", Text),
    Column("created_at", _Time, nullable=False),
    Column("updated_at", _Time, nullable=False),
    Index("operations_in_order", "id"),
    Index("operations_by_task", "task", "id"),
    Index("operations_by_state", "state", "id", postgresql_where=text("state <> 'succeeded'")),
    Index("operations_by_parent", "parent", postgresql_where=text("parent IS NOT NULL")),
    Index(
        "operations_in_lane",
        "lane",
        "id",
        postgresql_where=text("lane IS NOT NULL AND due_at IS NOT NULL"),
    ),
    Index(
        "operations_one_per_slot",
        "lane",
        "slot",
        unique=True,
        postgresql_where=text("slot IS NOT NULL"),
    ),
)


class Record(NamedTuple):
    key: str
    task: str
    task_id: str  # the first caller's Celery id; only that message may claim the operation
    parent: str | None  # set on a step
    fingerprint: str | None  # None until a process with the task's code has seen the call
    state: State
    revision: int
    attempt: int
    retries: int  # spent since it was recorded, or since a person last ran it again
    generation: int  # part of the idempotency key
    claim: str | None  # the latest attempt's token, kept after that attempt is given up
    policy: str | None
    maybe_applied: bool
    in_doubt: bool  # like maybe_applied, but cleared when someone finds that it was not
    cancel_requested: bool
    overruled: bool  # a person ran it again, so an earlier revoke or expiry no longer counts
    has_waiters: bool
    concurrency_key: str | None
    due_at: datetime | None  # set exactly while it is pending, or while reconcile is being asked
    window_from: datetime | None
    unknown_since: datetime | None
    arguments_type: str | None
    arguments: str | None  # None once erased
    result_type: str | None
    result: str | None
    error: str | None
    created_at: datetime
    updated_at: datetime
    now: datetime  # when this was read

    @classmethod
    def of(cls, row: Row) -> "Record":
        return cls(*row[:5], State(row[5]), *row[6 : len(cls._fields)])  # type: ignore[call-arg]

    @property
    def is_concluded(self) -> bool:
        """Whether callers have nothing left to wait for."""
        return self.state not in LIVE_STATES and self.due_at is None

    @property
    def is_due(self) -> bool:
        return self.due_at is not None and self.due_at <= self.now


_STORED = ["lane" if name == "concurrency_key" else name for name in Record._fields[:-1]]
COLUMNS = ", ".join(_STORED)
RECORD = f"{COLUMNS.replace('due_at', readable_time('due_at'))}, {NOW}"
CONCLUDED = "(o.state NOT IN ('pending', 'awaiting_review', 'running') AND o.due_at IS NULL)"


def has_state(state: State) -> str:
    """For statements that find their row by key.

    Unlike `=`, it gives the planner no reason to walk the state index, which looks tiny until a
    backlog arrives.
    """
    return f"o.state IS NOT DISTINCT FROM '{state}'"


_BY_KEY = Statement(f"SELECT {RECORD} FROM {{schema}}.operations WHERE key = %(key)s::text")
_LOCKED = Statement(
    f"SELECT {RECORD} FROM {{schema}}.operations WHERE key = %(key)s::text FOR UPDATE"
)
_BY_KEYS = Statement(
    f"SELECT {RECORD} FROM {{schema}}.operations WHERE key = ANY(%(keys)s::text[])"
)
_UNFINISHED_STEPS = Statement(f"""
    SELECT {RECORD} FROM {{schema}}.operations
    WHERE parent = %(parent)s::text AND state IS DISTINCT FROM 'succeeded'
""")
_HAS_FINISHED_STEP = Statement(f"""
    SELECT 1 FROM {{schema}}.operations o
    WHERE parent = %(parent)s::text AND {has_state(State.SUCCEEDED)} LIMIT 1
""")
_SILENT = Statement(f"""
    SELECT key, claim, {NOW} FROM {{schema}}.operations
    WHERE state = 'running' AND parent IS NULL AND alive_until < {NOW}
    ORDER BY id LIMIT %(limit)s::int FOR SHARE SKIP LOCKED
""")
_CLAIMED_WITH = Statement(f"""
    SELECT {RECORD} FROM {{schema}}.operations
    WHERE state = 'running' AND parent IS NULL AND claim = %(token)s::text
""")
_CANCEL_REQUESTED = Statement(
    "SELECT cancel_requested FROM {schema}.operations WHERE key = %(key)s::text"
)


def read(executor: Executor, key: str, *, lock: bool = False) -> Record | None:
    rows = executor.run(_LOCKED if lock else _BY_KEY, key=key)
    return Record.of(rows[0]) if rows else None


def read_many(executor: Executor, keys: list[str]) -> list[Record]:
    return [Record.of(row) for row in executor.run(_BY_KEYS, keys=keys)]


def is_cancel_requested(executor: Executor, key: str) -> bool:
    return any(requested for (requested,) in executor.run(_CANCEL_REQUESTED, key=key))


def unfinished_steps(executor: Executor, parent: str) -> list[Record]:
    return [Record.of(row) for row in executor.run(_UNFINISHED_STEPS, parent=parent)]


def has_finished_step(executor: Executor, parent: str) -> bool:
    return bool(executor.run(_HAS_FINISHED_STEP, parent=parent))


def silent_attempts(executor: Executor, limit: int) -> list[tuple[str, str, datetime]]:
    """Key, token and the time now, for attempts whose heartbeat is overdue."""
    return [(key, token, now) for key, token, now in executor.run(_SILENT, limit=limit)]


def claimed_with(executor: Executor, token: str) -> list[Record]:
    return [Record.of(row) for row in executor.run(_CLAIMED_WITH, token=token)]
