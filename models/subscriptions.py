"""How far each subscriber has come in the event log."""

from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, Table, Text

from .events import PROVISIONAL
from .postgres.metadata import metadata
from .postgres.statement import Executor, Statement

subscriptions = Table(
    "subscriptions",
    metadata,
    Column("type", Text, primary_key=True),
    Column("task", Text, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("in_worker_code", Boolean, nullable=False),
)


class Subscription(NamedTuple):
    type: str
    task: str
    position: int
    in_worker_code: bool


_ADD = Statement("""
    INSERT INTO {schema}.subscriptions AS s
    VALUES (%(type)s::text, %(task)s::text, %(position)s::bigint, %(in_worker_code)s::bool)
    ON CONFLICT (type, task) DO UPDATE SET in_worker_code = true
    WHERE excluded.in_worker_code AND NOT s.in_worker_code
""")
_BEHIND = Statement(f"""
    SELECT * FROM {{schema}}.subscriptions
    WHERE position < (SELECT max(position) FROM {{schema}}.events WHERE position < {PROVISIONAL})
""")
_LOCK = Statement("""
    SELECT position FROM {schema}.subscriptions
    WHERE type = %(type)s::text AND task = %(task)s::text FOR UPDATE SKIP LOCKED
""")
_ADVANCE = Statement("""
    UPDATE {schema}.subscriptions SET position = %(position)s::bigint
    WHERE type = %(type)s::text AND task = %(task)s::text
""")
_SUBSCRIBERS_OWN = Statement("""
    SELECT key FROM {schema}.operations WHERE key = ANY(%(keys)s::text[])
        AND (task = ANY(ARRAY(SELECT task FROM {schema}.subscriptions))) IS TRUE
""")


def add(executor: Executor, subscription: Subscription) -> None:
    executor.run(_ADD, **subscription._asdict())


def behind(executor: Executor) -> list[Subscription]:
    return [Subscription(*row) for row in executor.run(_BEHIND)]


def lock(executor: Executor, subscription: Subscription) -> int | None:
    """Its position now, or None if another worker is serving it."""
    rows = executor.run(_LOCK, type=subscription.type, task=subscription.task)
    return int(rows[0][0]) if rows else None


def advance(executor: Executor, subscription: Subscription, position: int) -> None:
    executor.run(_ADVANCE, type=subscription.type, task=subscription.task, position=position)


def subscribers_own(executor: Executor, keys: list[str]) -> set[str]:
    return {key for (key,) in executor.run(_SUBSCRIBERS_OWN, keys=keys)}
