"""The workers that say which messages they hold. Each row is a lease that its worker renews."""

from datetime import datetime

from sqlalchemy import Column, DateTime, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import NEED_NOT_BE_DURABLE, NOW, Executor, Statement, after

holders = Table(
    "holders",
    metadata,
    Column("id", Text, primary_key=True),
    Column("reported_at", DateTime(timezone=True), nullable=False),
    Column("alive_until", DateTime(timezone=True), nullable=False),
)

ALIVE = f"FROM {{schema}}.holders WHERE alive_until >= {NOW}"

_RENEW = Statement(f"""
    INSERT INTO {{schema}}.holders VALUES (%(id)s::text, {NOW}, {after("%(ttl)s::float8")})
    ON CONFLICT (id) DO UPDATE
        SET reported_at = excluded.reported_at, alive_until = excluded.alive_until
    RETURNING (SELECT reported_at FROM {{schema}}.holders WHERE id = %(id)s::text), reported_at,
        {NEED_NOT_BE_DURABLE}
""")
_LEAVE = Statement(f"""
    DELETE FROM {{schema}}.holders WHERE id IN (
        SELECT id FROM {{schema}}.holders WHERE id = %(id)s::text OR alive_until < {NOW}
        FOR UPDATE SKIP LOCKED
    )
""")
_IS_ANY_ALIVE = Statement(f"SELECT 1 {ALIVE} LIMIT 1")


def renew(executor: Executor, id_: str, ttl: float) -> tuple[datetime | None, datetime]:
    """It has just said all that it holds. Returns the times of its last report and of this one."""
    [(before, now, _)] = executor.run(_RENEW, id=id_, ttl=ttl)
    return before, now


def leave(executor: Executor, id_: str) -> None:
    """Also clears away those that have died."""
    executor.run(_LEAVE, id=id_)


def is_any_alive(executor: Executor) -> bool:
    return bool(executor.run(_IS_ANY_ALIVE))
