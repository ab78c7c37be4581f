"""How far each subscriber has come in the event log."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, DateTime, Table, Text

from .events import PROVISIONAL
from .postgres.metadata import metadata
from .postgres.statement import NOW, Executor, Statement

subscriptions = Table(
    "subscriptions",
    metadata,
    Column("type", Text, primary_key=True),
    Column("task", Text, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("in_worker_code", Boolean, nullable=False),
)

# Which app's workers have a subscription in their code. A row outlasts its subscription, so that
# a sender with older code cannot bring that back as one that every worker serves.
holders = Table(
    "subscription_holders",
    metadata,
    Column("type", Text, primary_key=True),
    Column("task", Text, primary_key=True),
    Column("app", Text, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),  # of the newest such worker
    Column("seen_at", DateTime(timezone=True), nullable=False),
)


class Subscription(NamedTuple):
    type: str
    task: str
    position: int
    in_worker_code: bool


class Standing(NamedTuple):
    type: str
    task: str
    position: int
    in_worker_code: bool
    # These three are None until a worker has said that it holds the subscription.
    app: str | None
    started_at: datetime | None
    seen_at: datetime | None
    behind_since: datetime | None  # the time of the next event that it has to look at
    now: datetime


_ADD = Statement("""
    INSERT INTO {schema}.subscriptions AS s
    SELECT %(type)s::text, %(task)s::text, %(position)s::bigint, %(in_worker_code)s::bool
    OR EXISTS (
        SELECT FROM {schema}.subscription_holders
        WHERE type = %(type)s::text AND task = %(task)s::text
    )
    ON CONFLICT (type, task) DO UPDATE SET in_worker_code = true
    WHERE excluded.in_worker_code AND NOT s.in_worker_code
""")
_BEHIND = Statement(f"""
    SELECT type, task, position, in_worker_code FROM {{schema}}.subscriptions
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
_HOLD = Statement(f"""
    INSERT INTO {{schema}}.subscription_holders AS h
    SELECT type, task, %(app)s::text, %(started_at)s::timestamptz, {NOW}
    FROM unnest(%(types)s::text[], %(tasks)s::text[]) AS held(type, task) ORDER BY type, task
    ON CONFLICT (type, task) DO UPDATE SET app = excluded.app, seen_at = excluded.seen_at,
        started_at = greatest(h.started_at, excluded.started_at)
""")
_STANDINGS = Statement(f"""
    SELECT type, task, position, in_worker_code, app, started_at, seen_at, (
        SELECT at FROM {{schema}}.events e
        WHERE e.position > s.position AND e.position < {PROVISIONAL} ORDER BY e.position LIMIT 1
    ), {NOW}
    FROM {{schema}}.subscriptions s LEFT JOIN {{schema}}.subscription_holders USING (type, task)
""")
_END = Statement(f"""
    WITH ended AS (
        DELETE FROM {{schema}}.subscriptions s
        WHERE type = %(type)s::text AND task = %(task)s::text AND position = %(position)s::bigint
            AND %(seen_at)s::timestamptz IS NOT DISTINCT FROM (
                SELECT seen_at FROM {{schema}}.subscription_holders h
                WHERE h.type = s.type AND h.task = s.task
            )
        RETURNING type, task, in_worker_code
    ), remembered AS (
        INSERT INTO {{schema}}.subscription_holders
        SELECT type, task, %(app)s::text, '1970-01-01Z', {NOW} FROM ended WHERE in_worker_code
        ON CONFLICT DO NOTHING
    )
    SELECT 1 FROM ended
""")
_CLOCK = Statement(f"SELECT {NOW}")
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


def clock(executor: Executor) -> datetime:
    now: datetime = executor.run(_CLOCK)[0][0]
    return now


def hold(executor: Executor, held: list[tuple[str, str]], app: str, started_at: datetime) -> None:
    """Says that a live worker has these types and tasks in its code."""
    types, tasks = [type_ for type_, _ in held], [task for _, task in held]
    executor.run(_HOLD, types=types, tasks=tasks, app=app, started_at=started_at)


def standings(executor: Executor) -> list[Standing]:
    return [Standing(*row) for row in executor.run(_STANDINGS)]


def end(executor: Executor, seen: Standing, app: str) -> bool:
    """False if it has been held or served since it was seen."""
    name = {"type": seen.type, "task": seen.task}
    return bool(executor.run(_END, **name, position=seen.position, seen_at=seen.seen_at, app=app))


def subscribers_own(executor: Executor, keys: list[str]) -> set[str]:
    return {key for (key,) in executor.run(_SUBSCRIBERS_OWN, keys=keys)}
