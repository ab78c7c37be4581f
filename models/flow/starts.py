"""The starts that a rate counts: one row for each, for as long as its period lasts."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Column, DateTime, Index, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import NEED_NOT_BE_DURABLE, NOW, Executor, Statement
from .held_messages import no_longer_counted

starts = Table(
    "starts",
    metadata,
    Column("gate", Text(collation="C"), primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("at", DateTime(timezone=True), nullable=False),
    Column("needed_until", DateTime(timezone=True), nullable=False),
    Index("starts_by_age", "needed_until"),
)


class Start(NamedTuple):
    number: int
    wait: float


# The claim that follows makes this durable. Its message no longer counts as on its way to a start.
_TAKE = Statement(f"""
    WITH taken AS MATERIALIZED (
        SELECT * FROM {{schema}}.take_start(
            %(gate)s::text, %(owner)s::text, %(most)s::int, %(period)s::float8,
            %(spacing)s::float8, %(lead)s::float8
        ) WHERE number IS NOT NULL AND {NEED_NOT_BE_DURABLE}
    ), arrived AS ({no_longer_counted("taken")})
    SELECT number, wait FROM taken
""")
# The lock orders this against the start that follows it a period later.
_PUT_OFF = Statement(f"""
    UPDATE {{schema}}.starts
    SET at = greatest(at, {NOW}), needed_until = needed_until + (greatest(at, {NOW}) - at)
    WHERE gate = %(gate)s::text AND number = %(number)s::bigint AND needed_until > {NOW}
        AND number + %(most)s::int > (
            SELECT started FROM {{schema}}.gates WHERE name = %(gate)s::text FOR SHARE
        ) AND {NEED_NOT_BE_DURABLE}
    RETURNING 1
""")
_BETWEEN = Statement("""
    SELECT number, at FROM {schema}.starts
    WHERE gate = %(gate)s::text AND number BETWEEN %(first)s::bigint AND %(last)s::bigint
""")


def take(
    executor: Executor,
    gate: str,
    key: str,
    owner: str,
    rate: tuple[int, float],
    spacing: float,
    lead: float,
) -> Start | None:
    """None if no start is free within `lead` seconds. `owner` is who gives the key that rate."""
    fields = {"most": rate[0], "period": rate[1], "spacing": spacing, "lead": lead}
    rows = executor.run(_TAKE, gate=gate, key=key, owner=owner, **fields)
    return Start(*rows[0]) if rows else None


def put_off(executor: Executor, gate: str, most: int, start: Start) -> bool:
    """It happens only now. False if its period is over, so that another may have its place."""
    return bool(executor.run(_PUT_OFF, gate=gate, most=most, number=start.number))


def between(executor: Executor, gate: str, first: int, last: int) -> dict[int, datetime]:
    return dict(executor.run(_BETWEEN, gate=gate, first=first, last=last))
