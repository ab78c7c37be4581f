"""The verdicts table. It is append-only, and a todo is done only with a passing row here."""

from sqlalchemy import Boolean, Column, ForeignKey, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import Executor, Statement
from .runs import runs

verdicts = Table(
    "verdicts",
    metadata,
    Column("run_id", Text(collation="C"), ForeignKey(runs.c.id), primary_key=True),
    Column("passed", Boolean, nullable=False),
    Column("notes", Text, nullable=False),
    Column("knows_terms", Boolean, nullable=False),
)

_APPEND = Statement("""
    WITH appended AS (
        INSERT INTO {schema}.verdicts
        VALUES (%(run_id)s::text, %(passed)s::bool, %(notes)s::text, true)
    )
    INSERT INTO {schema}.events (type, key, data) VALUES (
        'run.validator', %(todo_key)s::text,
        jsonb_build_object('run', %(run_id)s::text, 'step', 'validator', 'ok', %(passed)s::bool)
    )
""")
_OF_RUNS = Statement(
    "SELECT run_id, passed, notes FROM {schema}.verdicts WHERE run_id = ANY(%(ids)s::text[])"
)


def append(executor: Executor, todo_key: str, run_id: str, passed: bool, notes: str) -> None:
    executor.run(_APPEND, todo_key=todo_key, run_id=run_id, passed=passed, notes=notes)


def of_runs(executor: Executor, ids: list[str]) -> dict[str, tuple[bool, str]]:
    """Whether each run passed, and the rest of its verdict as JSON."""
    return {run_id: (passed, notes) for run_id, passed, notes in executor.run(_OF_RUNS, ids=ids)}
