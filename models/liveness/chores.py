"""Chores that one worker at a time does for all, and when each was last done."""

from sqlalchemy import Boolean, Column, DateTime, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import NEED_NOT_BE_DURABLE, NOW, Executor, Statement, after

turns = Table(
    "turns",
    metadata,
    Column("chore", Text, primary_key=True),
    Column("worker", Text, nullable=False),
    Column("taken_at", DateTime(timezone=True), nullable=False),
    Column("opens_packs", Boolean, nullable=False),  # its worker does
)

_TAKE = Statement(f"""
    INSERT INTO {{schema}}.turns AS t VALUES (%(chore)s::text, %(worker)s::text, {NOW}, true)
    ON CONFLICT (chore) DO UPDATE SET worker = excluded.worker, taken_at = excluded.taken_at
    WHERE t.taken_at NOT BETWEEN {after("-%(period)s::float8")} AND {after("%(period)s::float8")}
    RETURNING {NEED_NOT_BE_DURABLE}
""")


def take_turn(executor: Executor, chore: str, worker: str, period: float) -> bool:
    """Whether it is this worker's turn: nobody has taken one in the last `period` seconds."""
    return bool(executor.run(_TAKE, chore=chore, worker=worker, period=period))
