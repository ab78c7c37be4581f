"""The operations table: what it holds, and how it is read."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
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
from .postgres.statement import NOW, Executor, Row, Statement, opaque, readable_time
from .states import LIVE_STATES, State

_Name = Text(collation="C")
_Time = DateTime(timezone=True)
# Only an outcome is looked up this way, so a job costs the index one entry.
IS_FOUND_BY_TASK_ID = """parent IS NULL AND task_id <> key
    AND state NOT IN ('pending', 'awaiting_review', 'running')"""

# For one that is due as of its last change, before all times; for one that was put off, its time.
WAKES_AT = """
CASE
    WHEN due_at > updated_at THEN due_at
    WHEN due_at IS NOT NULL THEN '-infinity'::timestamp with time zone
    ELSE NULL::timestamp with time zone
END"""

operations = Table(
    "operations",
    metadata,
    Column("id", BigInteger, nullable=False),
    Column("key", _Name, primary_key=True),
    Column("task", _Name, nullable=False),
    Column("task_id", Text, nullable=False),
    Column("parent", _Name),
    Column("fingerprint", Text),
    Column("digests", Text),
    Column("plain_key", _Name),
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
    Column("is_joined", Boolean, nullable=False),  # its moves may have to be counted in a join
    Column("lane", _Name),  # the concurrency key
    Column("lane_limit", Integer),  # its task's concurrency_limit when it was last parked
    Column("slot", Integer),  # its seat under that key, while it runs
    Column("due_at", _Time),
    Column("first_due_at", _Time),  # as its first claim found it, for the time that it waited
    Column("alive_until", _Time),  # as of its claim; `heartbeats` may know of a later time
    Column("window_from", _Time),
    Column("unknown_since", _Time),
    Column("arguments_type", Text),
    Column("arguments", Text),
    Column("result_type", Text),
    Column("result", Text),
    Column("error", Text),
    Column("waits_for", Text),
    Column("undoing", Text),
    Column("role", Text),
    Column("raised", Text),
    Column("is_passed", Boolean, nullable=False),
    Column("is_concurrent", Boolean, nullable=False),
    Column("created_at", _Time, nullable=False),
    Column("updated_at", _Time, nullable=False),
    Index("operations_in_order", "id"),
    Index(
        "operations_one_per_plain_key",
        "plain_key",
        unique=True,
        postgresql_where=text("plain_key IS NOT NULL"),
    ),
    Index(
        "operations_ended_by_task_id",
        "task_id",
        postgresql_using="hash",
        postgresql_where=text(IS_FOUND_BY_TASK_ID),
    ),
    Index("operations_by_task", "task", "id"),
    Index("operations_by_state", "state", "id", postgresql_where=text("state <> 'succeeded'")),
    Index("operations_by_parent", "parent", postgresql_where=text("parent IS NOT NULL")),
    Index(
        "operations_in_line",
        "lane",
        text(f"({WAKES_AT})"),
        text("(id + 0)"),
        postgresql_where=text(f"lane IS NOT NULL AND {WAKES_AT} IS NOT NULL"),
    ),
    Index(
        "operations_in_lane",  # only workers of 0.1.0 read this one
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


class Role(StrEnum):
    """Of a step. One that cannot be taken back has none."""

    UNDOABLE = "undoable"
    UNDO = "undo"


class Record(NamedTuple):
    key: str
    task: str
    task_id: str  # the first caller's Celery id; only that message may claim the operation
    parent: str | None  # set on a step
    # Only 0.1.0 writes this. Where it is missing, a worker of 0.1.0 reads the row before its claim,
    # and so finds the generation.
    fingerprint: str | None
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
    digests: str | None  # None until a process with the task's code has seen the call
    arguments_type: str | None
    arguments: str | None  # None once erased
    result_type: str | None
    result: str | None
    error: str | None
    # Of a workflow:
    waits_for: str | None  # why it was suspended; then empty. None if it never was
    undoing: str | None  # why its steps are being undone. Once it is set, only undos start
    # Of a step:
    role: str | None
    raised: str | None  # its latest error, for a replay to raise again
    is_passed: bool  # its body, or for an undo a person, has gone on without it, for good
    is_concurrent: bool  # started by another thread or asyncio task, and so in no fixed order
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
    def is_bound(self) -> bool:
        """Whether some version of its task has taken the call."""
        return self.digests is not None or self.fingerprint is not None

    @property
    def is_due(self) -> bool:
        return self.due_at is not None and self.due_at <= self.now


_STORED = ["lane" if name == "concurrency_key" else name for name in Record._fields[:-1]]
COLUMNS = ", ".join(_STORED)
RECORD = f"{COLUMNS.replace('due_at', readable_time('due_at'))}, {NOW}"
CONCLUDED = "(o.state NOT IN ('pending', 'awaiting_review', 'running') AND o.due_at IS NULL)"


# A token may be a claim's own, or its request's, which is the part before the dot.
IS_CLAIMED_BY = """state = 'running' AND parent IS NULL
    AND (claim = ANY(%(tokens)s::text[]) OR split_part(claim, '.', 1) = ANY(%(tokens)s::text[]))"""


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
_SPELLINGS = f"""(
    SELECT * FROM {{schema}}.operations WHERE key = ANY({opaque("keys", "text[]")})
    UNION ALL SELECT * FROM {{schema}}.operations WHERE plain_key = %(plain_key)s::text
) found"""
_BY_ANY_SPELLING = Statement(
    f"SELECT {RECORD} FROM {_SPELLINGS} ORDER BY key = %(key)s::text DESC, id LIMIT 1"
)
_OTHER_SPELLING = Statement(f"""
    SELECT key FROM {_SPELLINGS}
    WHERE key <> %(key)s::text AND coalesce(digests, fingerprint) IS NOT NULL LIMIT 1
""")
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
_KINDS_OF_STEPS = Statement(f"""
    SELECT count(*) > 0, coalesce(bool_or(role = '{Role.UNDOABLE}' AND state = 'succeeded'), false)
    FROM {{schema}}.operations WHERE parent = %(parent)s::text
""")
_CLAIMED_WITH = Statement(f"SELECT {RECORD} FROM {{schema}}.operations WHERE {IS_CLAIMED_BY}")
# Undoing is what the cancel has asked for, so that is not to stop.
_CANCEL_REQUESTED = Statement(
    "SELECT cancel_requested AND undoing IS NULL FROM {schema}.operations WHERE key = %(key)s::text"
)


def read(executor: Executor, key: str, *, lock: bool = False) -> Record | None:
    rows = executor.run(_LOCKED if lock else _BY_KEY, key=key)
    return Record.of(rows[0]) if rows else None


def find(
    executor: Executor, key: str, plain_key: str | None, others: Sequence[str] = ()
) -> Record | None:
    """Under its key, or else under another spelling of it."""
    rows = executor.run(_BY_ANY_SPELLING, key=key, keys=[key, *others], plain_key=plain_key)
    return Record.of(rows[0]) if rows else None


def first_of_others(
    executor: Executor, key: str, plain_key: str, others: Sequence[str]
) -> str | None:
    """The key of another operation that stands for the same values and has been bound."""
    rows = executor.run(_OTHER_SPELLING, key=key, keys=list(others), plain_key=plain_key)
    return str(rows[0][0]) if rows else None


def read_many(executor: Executor, keys: list[str]) -> list[Record]:
    return [Record.of(row) for row in executor.run(_BY_KEYS, keys=keys)]


def is_cancel_requested(executor: Executor, key: str) -> bool:
    return any(requested for (requested,) in executor.run(_CANCEL_REQUESTED, key=key))


def unfinished_steps(executor: Executor, parent: str) -> list[Record]:
    return [Record.of(row) for row in executor.run(_UNFINISHED_STEPS, parent=parent)]


def has_finished_step(executor: Executor, parent: str) -> bool:
    return bool(executor.run(_HAS_FINISHED_STEP, parent=parent))


class Progress(NamedTuple):
    has_begun_a_step: bool
    has_step_to_undo: bool


def progress(executor: Executor, parent: str) -> Progress:
    return Progress(*executor.run(_KINDS_OF_STEPS, parent=parent)[0])


def claimed_with(executor: Executor, token: str) -> list[Record]:
    return [Record.of(row) for row in executor.run(_CLAIMED_WITH, tokens=[token])]
