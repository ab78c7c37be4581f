"""What a run's commands print, stored as they print it so that any host can follow along."""

from typing import NamedTuple

from sqlalchemy import BigInteger, Column, ForeignKey, Index, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import NEED_NOT_BE_DURABLE, Executor, Statement
from .runs import IS_ERASED, runs

run_output = Table(
    "run_output",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("run_id", Text(collation="C"), ForeignKey(runs.c.id), nullable=False),
    Column("step", Text, nullable=False),
    Column("text", Text, nullable=False),
    Index("run_output_by_run", "run_id", "id"),
)


class Piece(NamedTuple):
    cursor: int
    run_id: str
    step: str
    text: str


# The lock makes a run's pieces commit in the order of their ids, so a follower skips none.
_APPEND = Statement(f"""
    INSERT INTO {{schema}}.run_output (run_id, step, text)
    SELECT %(run_id)s::text, %(step)s::text,
        CASE WHEN {IS_ERASED} THEN '' ELSE %(text)s::text END
    FROM pg_advisory_xact_lock(hashtextextended(%(run_id)s::text, 0))
    RETURNING id, {NEED_NOT_BE_DURABLE}
""")
_DROP = Statement(
    f"DELETE FROM {{schema}}.run_output WHERE id = ANY(%(ids)s::bigint[]) AND {NEED_NOT_BE_DURABLE}"
)
_AFTER = Statement("""
    WITH of_todo AS MATERIALIZED (
        SELECT o.id, run_id, step, text FROM {schema}.runs r
        JOIN {schema}.run_output o ON run_id = r.id AND o.id > %(cursor)s::bigint
        WHERE todo_id = %(todo_id)s::text
    )
    SELECT * FROM of_todo ORDER BY id LIMIT %(limit)s::int
""")


def append(executor: Executor, run_id: str, step: str, text: str) -> int:
    return int(executor.run(_APPEND, run_id=run_id, step=step, text=text)[0][0])


def drop(executor: Executor, ids: list[int]) -> None:
    executor.run(_DROP, ids=ids)


def after(executor: Executor, todo_id: str, cursor: int, limit: int) -> list[Piece]:
    rows = executor.run(_AFTER, todo_id=todo_id, cursor=cursor, limit=limit)
    return [Piece(*row) for row in rows]
