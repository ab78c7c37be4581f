"""The runs table: where each try at a todo stands.

| stage    | waits for                                   |
|----------|---------------------------------------------|
| prepare  | the prepare step                            |
| queued   | other todos, or its turn                    |
| plan     | the planner                                 |
| review   | a person                                    |
| work     | the chord, the verifier and the validator   |
| validate | the validator, after a failure before that  |
| land     | the lander, and the validator again         |

A new `round`, whose steps have keys of their own, begins with each decision on a plan, each call
from the line, each try at landing, and each time that the work must be verified again.

`turned_away` is what a worker said that got a step and lacks the pipeline. It is cleared when the
run is sent again or moves on, or a step begins.
"""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import (
    ARRAY,
    Boolean,
    Column,
    DateTime,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
    UniqueConstraint,
    text,
)

from ..outbox import KEPT
from ..postgres.metadata import metadata
from ..postgres.statement import NOW, Executor, Row, Statement, after
from . import todos
from .todos import TodoRecord

_Time = DateTime(timezone=True)

runs = Table(
    "runs",
    metadata,
    Column("id", Text(collation="C"), primary_key=True),
    Column("todo_id", Text(collation="C"), ForeignKey(todos.todos.c.id), nullable=False),
    Column("number", Integer, nullable=False),
    Column("round", Integer, nullable=False),
    Column("stage", Text, nullable=False),
    Column("steps", ARRAY(Text), nullable=False),
    Column("queue", Text),
    Column("feedback", Text, nullable=False),
    Column("plan", Text),
    Column("plan_feedback", Text, nullable=False),
    Column("review_version", Integer),
    Column("approved_by", Text),
    Column("branch", Text),
    Column("base_commit", Text),
    Column("start_commit", Text),
    Column("head_commit", Text),
    Column("turned_away", Text),
    Column("resends", Integer, nullable=False),
    Column("sent_at", _Time, nullable=False),
    Column("started_at", _Time, nullable=False),
    Column("ended_at", _Time),
    Column("admitted", Boolean, nullable=False),
    Column("fenced", Boolean, nullable=False),
    Column("adopts", Boolean, nullable=False),
    Column("lands_on", Text),
    Column("held_verdict", Text),
    Column("cancelled_by", Text),
    UniqueConstraint("todo_id", "number"),
    Index("runs_one_live", "todo_id", unique=True, postgresql_where=text("ended_at IS NULL")),
)


class Stage(StrEnum):
    PREPARE = "prepare"
    QUEUED = "queued"
    PLAN = "plan"
    REVIEW = "review"
    WORK = "work"
    VALIDATE = "validate"
    LAND = "land"


class RunRecord(NamedTuple):
    id: str
    todo_id: str
    number: int
    round: int
    stage: str
    steps: list[str]  # those that this round owes before the validator, in order
    queue: str | None
    feedback: str  # why the run before failed
    plan: str | None
    plan_feedback: str  # why the plan was sent back
    review_version: int | None
    approved_by: str | None
    branch: str | None
    base_commit: str | None
    start_commit: str | None  # the work of the run before
    head_commit: str | None
    started_at: datetime
    ended_at: datetime | None
    admitted: bool = False  # it has had its turn
    fenced: bool = False  # the first release's workers must keep off it
    adopts: bool = False  # no worker runs: the work is `start_commit`
    lands_on: str | None = None
    held_verdict: str | None = None  # it has passed, and is recorded once the work has landed
    cancelled_by: str | None = None  # asked while it was landing; empty if nobody is named


class NewRun(NamedTuple):
    id: str
    todo_id: str
    number: int
    queue: str | None
    feedback: str
    plan: str | None = None
    plan_feedback: str = ""
    review_version: int | None = None
    approved_by: str | None = None
    branch: str | None = None
    base_commit: str | None = None
    start_commit: str | None = None
    admitted: bool = False
    fenced: bool = False
    adopts: bool = False
    lands_on: str | None = None


class Idle(NamedTuple):
    """A live run that no worker has in hand."""

    todo_key: str
    pipeline: str
    turned_away: str | None
    has_begun: bool


def step_key(run_id: str, round_: int, step: str) -> str:
    return f"run:{run_id}:{round_}:{step}"


# The operations of the run `r`. The semicolon follows the colon, so this is a range of the index.
OWN_OPERATIONS = "o.key > 'run:' || r.id || ':' AND o.key < 'run:' || r.id || ';'"

# For what an attempt that was given up may still write.
IS_ERASED = """EXISTS (
    SELECT FROM {schema}.runs r JOIN {schema}.todos t ON t.id = r.todo_id
    WHERE r.id = %(run_id)s::text AND t.erased_at IS NOT NULL
)"""

_RECORD = ", ".join(f"r.{name}" for name in RunRecord._fields)
_TYPES = {"number": "int", "round": "int", "review_version": "int", "steps": "text[]"}
_TYPES |= dict.fromkeys(("admitted", "fenced", "adopts"), "bool")
_ADVANCED = (
    *("round", "stage", "steps", "queue", "branch", "base_commit"),
    *("plan", "plan_feedback", "review_version", "approved_by"),
    *("start_commit", "head_commit", "admitted", "fenced", "adopts", "lands_on", "held_verdict"),
)
_IS_WITH_WORKERS = "r.stage NOT IN ('review', 'queued')"
_IS_LIVE = "r.id = %(id)s::text AND r.ended_at IS NULL"


def _parameter(name: str) -> str:
    return f"%({name})s::{_TYPES.get(name, 'text')}"


_INSERT = Statement(f"""
    INSERT INTO {{schema}}.runs AS r ({", ".join(NewRun._fields)})
    VALUES ({", ".join(map(_parameter, NewRun._fields))}) RETURNING {_RECORD}
""")
_ADVANCE = Statement(f"""
    UPDATE {{schema}}.runs r SET sent_at = {NOW}, resends = 0, turned_away = NULL,
        {", ".join(f"{name} = {_parameter(name)}" for name in _ADVANCED)}
    WHERE {_IS_LIVE} AND round = %(seen_round)s::int AND stage = %(seen_stage)s::text RETURNING 1
""")
_END = Statement(f"""
    UPDATE {{schema}}.runs r SET ended_at = {NOW}, head_commit = %(head_commit)s::text,
        held_verdict = NULL, lands_on = %(landed_on)s::text
    WHERE {_IS_LIVE} AND round = %(round)s::int RETURNING 1
""")
_ASK_TO_CANCEL = Statement(f"""
    UPDATE {{schema}}.runs r SET cancelled_by = %(by)s::text
    WHERE {_IS_LIVE} AND cancelled_by IS NULL RETURNING 1
""")
_NOTE_RESENT = Statement(f"""
    UPDATE {{schema}}.runs r SET sent_at = {NOW}, resends = resends + 1, turned_away = NULL
    WHERE {_IS_LIVE} AND sent_at < {after("-%(quiet)s::float8")} RETURNING 1
""")
_NOTE_SERVED = Statement(
    f"UPDATE {{schema}}.runs r SET turned_away = NULL WHERE {_IS_LIVE} AND turned_away IS NOT NULL"
)
_NOTE_TURNED_AWAY = Statement(f"""
    UPDATE {{schema}}.runs r SET turned_away = %(said)s::text FROM {{schema}}.todos t
    WHERE {_IS_LIVE} AND {_IS_WITH_WORKERS} AND t.id = r.todo_id
        AND t.pipeline = %(pipeline)s::text
""")
WITH_TODO = f"""
    SELECT {_RECORD}, {todos.RECORD} FROM {{schema}}.runs r
    JOIN {{schema}}.todos t ON t.id = r.todo_id
"""
_READ = Statement(f"{WITH_TODO} WHERE r.id = %(id)s::text")
_OF_TODOS = Statement(
    f"SELECT {_RECORD} FROM {{schema}}.runs r WHERE todo_id = ANY(%(ids)s::text[])"
)
_IS_WANTED = Statement(f"""
    SELECT 1 FROM {{schema}}.runs r, {{schema}}.operations o
    WHERE {_IS_LIVE} AND o.key = %(key)s::text AND o.attempt = %(attempt)s::int
        AND o.state IS NOT DISTINCT FROM 'running'
""")

_IDLE = f"""
    t.key, t.pipeline, r.turned_away, has_begun
    FROM {{schema}}.runs r JOIN {{schema}}.todos t ON t.id = r.todo_id, LATERAL (
        SELECT coalesce(bool_or(o.attempt > 0), false) AS has_begun,
            bool_or(o.state = 'running') AS is_busy
        FROM {{schema}}.operations o WHERE {OWN_OPERATIONS}
    ) received
    WHERE r.ended_at IS NULL AND {_IS_WITH_WORKERS} AND is_busy IS NOT TRUE
"""
_IDLE_OF_TODO = Statement(f"SELECT {_IDLE} AND t.key = %(key)s::text")
_TURNED_AWAY = Statement(f"""
    SELECT DISTINCT ON (t.pipeline) {_IDLE} AND r.turned_away IS NOT NULL
    ORDER BY t.pipeline, t.position
""")

_QUIET_SINCE = after("-%(quiet)s::float8")
_IS_QUIET = f"""
    r.ended_at IS NULL AND {_IS_WITH_WORKERS} AND r.sent_at < {_QUIET_SINCE}
    AND t.pipeline = ANY(%(pipelines)s::text[])
"""
_OWED_MESSAGES = f"{{schema}}.outbox o WHERE {OWN_OPERATIONS} AND o.state IS DISTINCT FROM {KEPT}"
_BACKED_OFF = after("-%(quiet)s::float8 * 2 ^ least(r.resends, 10)")
_STRANDED = Statement(f"""
    {WITH_TODO} WHERE {_IS_QUIET} AND r.sent_at < {_BACKED_OFF}
        AND NOT EXISTS (SELECT FROM {_OWED_MESSAGES} OFFSET 0)
        AND NOT EXISTS (
            SELECT FROM {{schema}}.operations o WHERE {OWN_OPERATIONS}
                AND (o.state IN ('pending', 'running') OR o.updated_at > {_QUIET_SINCE}) OFFSET 0
        )
    ORDER BY r.sent_at LIMIT %(limit)s::int
""")
_MISROUTED = Statement(f"""
    SELECT m.key, wanted.queue
    FROM {{schema}}.runs r JOIN {{schema}}.todos t ON t.id = r.todo_id
    JOIN unnest(%(pipelines)s::text[], %(queues)s::text[]) wanted (pipeline, queue)
        USING (pipeline),
    LATERAL (SELECT key FROM {_OWED_MESSAGES} AND o.queue <> wanted.queue OFFSET 0) m
    WHERE {_IS_QUIET} AND r.queue IS DISTINCT FROM wanted.queue
        AND (SELECT state FROM {{schema}}.operations WHERE key = m.key) = 'pending'
    LIMIT %(limit)s::int
""")


def with_todo(row: Row) -> tuple[RunRecord, TodoRecord]:
    width = len(RunRecord._fields)
    return RunRecord(*row[:width]), TodoRecord(*row[width:])


def insert(executor: Executor, new: NewRun) -> RunRecord:
    return RunRecord(*executor.run(_INSERT, **new._asdict())[0])


def advance(executor: Executor, seen: RunRecord, to: RunRecord) -> bool:
    """False if the run has ended, or has left the stage in which it was seen."""
    changes = {name: getattr(to, name) for name in _ADVANCED}
    return bool(
        executor.run(_ADVANCE, id=seen.id, seen_round=seen.round, seen_stage=seen.stage, **changes)
    )


def end(
    executor: Executor,
    seen: RunRecord,
    head_commit: str | None = None,
    landed_on: str | None = None,
) -> bool:
    """False if the run has ended already, or has gone on to another round."""
    outcome = {"head_commit": head_commit, "landed_on": landed_on}
    return bool(executor.run(_END, id=seen.id, round=seen.round, **outcome))


def ask_to_cancel(executor: Executor, run: RunRecord, by: str | None) -> bool:
    """False if somebody has asked already."""
    return bool(executor.run(_ASK_TO_CANCEL, id=run.id, by=by or ""))


def note_resent(executor: Executor, seen: RunRecord, quiet: float) -> bool:
    """False if its canvas was sent within the last `quiet` seconds."""
    return bool(executor.run(_NOTE_RESENT, id=seen.id, quiet=quiet))


def note_turned_away(executor: Executor, run_id: str, pipeline: str, said: str) -> None:
    executor.run(_NOTE_TURNED_AWAY, id=run_id, pipeline=pipeline, said=said)


def note_served(executor: Executor, run_id: str) -> None:
    executor.run(_NOTE_SERVED, id=run_id)


def idle(executor: Executor, todo_key: str) -> Idle | None:
    rows = executor.run(_IDLE_OF_TODO, key=todo_key)
    return Idle(*rows[0]) if rows else None


def turned_away(executor: Executor) -> list[Idle]:
    """The oldest of each pipeline."""
    return [Idle(*row) for row in executor.run(_TURNED_AWAY)]


def read(executor: Executor, run_id: str) -> tuple[RunRecord, TodoRecord] | None:
    rows = executor.run(_READ, id=run_id)
    return with_todo(rows[0]) if rows else None


def of_todos(executor: Executor, ids: list[str]) -> list[RunRecord]:
    """Oldest first."""
    found = (RunRecord(*row) for row in executor.run(_OF_TODOS, ids=ids))
    return sorted(found, key=lambda run: run.number)


def is_wanted(executor: Executor, run_id: str, key: str, attempt: int) -> bool:
    """Whether the run goes on, and this attempt still holds its step."""
    return bool(executor.run(_IS_WANTED, id=run_id, key=key, attempt=attempt))


def stranded(
    executor: Executor, pipelines: list[str], quiet: float, limit: int
) -> list[tuple[RunRecord, TodoRecord]]:
    """Live runs that have been `quiet`, and for which no step and no message is on its way."""
    rows = executor.run(_STRANDED, pipelines=pipelines, quiet=quiet, limit=limit)
    return [with_todo(row) for row in rows]


def misrouted(
    executor: Executor, queues: dict[str, str], quiet: float, limit: int
) -> list[tuple[str, str]]:
    """Steps that wait in another queue than their pipeline's: each one's key, and that queue."""
    named = {"pipelines": list(queues), "queues": list(queues.values())}
    return [(key, to) for key, to in executor.run(_MISROUTED, quiet=quiet, limit=limit, **named)]
