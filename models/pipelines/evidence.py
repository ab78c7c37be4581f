"""The evidence table. It has one row for each attempt that finished a step.

It is append-only, but for the erasure of a todo's text.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    ForeignKey,
    Integer,
    Table,
    Text,
    UniqueConstraint,
)

from ..postgres.metadata import metadata
from ..postgres.statement import NOW, Executor, Row, Statement, after
from .runs import IS_ERASED, OWN_OPERATIONS, WITH_TODO, RunRecord, runs, with_todo
from .todos import TodoRecord

evidence = Table(
    "evidence",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("run_id", Text(collation="C"), ForeignKey(runs.c.id), nullable=False),
    Column("round", Integer, nullable=False),
    Column("step", Text(collation="C"), nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("ended_at", DateTime(timezone=True), nullable=False),
    Column("findings", Text, nullable=False),
    Column("definition", Text),
    UniqueConstraint("run_id", "round", "step", "attempt"),
)


class EvidenceRecord(NamedTuple):
    id: int
    run_id: str
    round: int
    step: str
    attempt: int
    started_at: datetime
    ended_at: datetime
    findings: str  # JSON
    definition: str | None = None  # a digest of the pipeline, as the step's worker had it


class NewEvidence(NamedTuple):
    run_id: str
    round: int
    step: str
    attempt: int
    seconds: float
    findings: str
    todo_key: str
    event_type: str
    event_data: str
    definition: str = ""


class StepOperation(NamedTuple):
    key: str
    round: int
    step: str
    state: str
    attempt: int
    error: str | None
    created_at: datetime
    updated_at: datetime


class WholeRun(NamedTuple):
    """As it stood at one instant, so a step that has its receipt also has its evidence."""

    run: RunRecord
    todo: TodoRecord
    operations: Sequence[StepOperation] = ()
    evidence: Sequence[EvidenceRecord] = ()


# A step's start is worked back from its length, so that no worker's clock is compared with another.
_APPEND = Statement(f"""
    WITH appended AS (
        INSERT INTO {{schema}}.evidence ({", ".join(EvidenceRecord._fields[1:])})
        VALUES (
            %(run_id)s::text, %(round)s::int, %(step)s::text, %(attempt)s::int,
            {after("-%(seconds)s::float8")}, {NOW}, CASE WHEN {IS_ERASED}
                THEN {{schema}}.erased_findings(%(findings)s::text) ELSE %(findings)s::text END,
            %(definition)s::text
        )
        ON CONFLICT (run_id, round, step, attempt) DO NOTHING RETURNING 1
    )
    INSERT INTO {{schema}}.events (type, key, data)
    SELECT %(event_type)s::text, %(todo_key)s::text, %(event_data)s::text::jsonb FROM appended
""")
_EVIDENCE = f"SELECT {', '.join(EvidenceRecord._fields)} FROM {{schema}}.evidence"
_OF_RUNS = Statement(f"{_EVIDENCE} WHERE run_id = ANY(%(ids)s::text[])")
# Hidden from the planner, which would otherwise plan afresh for each run.
_RUN_ID = "(SELECT %(run_id)s::text)"
_STEPS = f"""
    SELECT key, state, attempt, error, created_at, updated_at
    FROM (SELECT {_RUN_ID} AS id) r, {{schema}}.operations o
    WHERE {OWN_OPERATIONS} AND parent IS NULL
"""
_OPERATIONS = Statement(_STEPS)
# Joined on nothing, so each row holds one of the three and is null in the others' columns.
_WHOLE_RUN = Statement(f"""
    SELECT * FROM ({_STEPS}) steps
    FULL JOIN ({_EVIDENCE} WHERE run_id = {_RUN_ID}) recorded ON false
    FULL JOIN ({WITH_TODO} WHERE r.id = {_RUN_ID}) run ON false
""")
_EVIDENCE_AT = 6
_RUN_AT = _EVIDENCE_AT + len(EvidenceRecord._fields)


def append(executor: Executor, new: NewEvidence) -> None:
    """Safe to repeat."""
    executor.run(_APPEND, **new._asdict())


def of_runs(executor: Executor, ids: list[str]) -> list[EvidenceRecord]:
    """Oldest first."""
    return sorted(EvidenceRecord(*row) for row in executor.run(_OF_RUNS, ids=ids))


def operations_of(executor: Executor, run_id: str) -> list[StepOperation]:
    """Every step of the run that has been recorded, oldest first."""
    return _operations(executor.run(_OPERATIONS, run_id=run_id))


def whole_run(executor: Executor, run_id: str) -> WholeRun | None:
    """Its operations and its evidence are oldest first."""
    steps, recorded, found = [], [], None
    for row in executor.run(_WHOLE_RUN, run_id=run_id):
        if row[0] is not None:
            steps.append(row[:_EVIDENCE_AT])
        elif row[_EVIDENCE_AT] is not None:
            recorded.append(EvidenceRecord(*row[_EVIDENCE_AT:_RUN_AT]))
        else:
            found = with_todo(row[_RUN_AT:])
    return found and WholeRun(*found, _operations(steps), sorted(recorded))


def _operations(rows: Iterable[Row]) -> list[StepOperation]:
    found = []
    for key, *rest in rows:
        _, _, round_, step = key.split(":", 3)
        found.append(StepOperation(key, int(round_), step, *rest))
    return sorted(found, key=lambda operation: operation.created_at)
