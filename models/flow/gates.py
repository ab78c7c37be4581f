"""Gates: whatever holds back many operations at once. One that nothing closes needs no row.

`task:NAME` has a task's pause and breaker, `rate:KEY` a rate key's starts and throttling, and
`restore:NAME` is paused for the operations that are older than a restore of Postgres.
"""

import json
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    Index,
    Integer,
    Table,
    Text,
    text,
)

from ..postgres.metadata import metadata
from ..postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_RELAYS,
    Executor,
    Statement,
    after,
    opaque,
)

TASK, RATE, RESTORE = "task:", "rate:", "restore:"
_Time = DateTime(timezone=True)

gates = Table(
    "gates",
    metadata,
    Column("name", Text(collation="C"), primary_key=True),
    Column("revision", BigInteger, nullable=False),  # rises whenever `look_at` is asked for
    Column("look_at", _Time),  # when a relay is to see whether messages can be let through
    Column("needed_until", _Time, nullable=False),
    Column("paused_at", _Time),
    Column("paused_by", Text),
    Column("failures", Integer, nullable=False),
    Column("tripped_at", _Time),
    Column("probes", Integer, nullable=False),
    Column("probe_at", _Time),
    Column("released_at", _Time),
    Column("is_relapse", Boolean, nullable=False),
    Column("throttled_until", _Time),
    Column("most", Integer),
    Column("period", Double),
    Column("rate_by", Text),  # the task that gave it that rate
    Column("rate_until", _Time),  # for so long it binds those with a faster one
    Column("started", BigInteger, nullable=False),
    Index("gates_to_look_at", "look_at", postgresql_where=text("look_at IS NOT NULL")),
)


class Gate(NamedTuple):
    name: str
    revision: int
    look_at: datetime | None
    paused_at: datetime | None
    paused_by: str | None
    failures: int  # ambiguous endings in a row
    tripped_at: datetime | None  # set while the breaker holds the task
    probes: int
    probe_at: datetime | None
    released_at: datetime | None
    is_relapse: bool  # it has tripped soon after it let all go
    throttled_until: datetime | None
    most: int | None  # the rate, as the latest message held here knew it; or a breaker's count
    period: float | None
    started: int
    now: datetime

    @property
    def is_throttled(self) -> bool:
        return self.throttled_until is not None and self.throttled_until > self.now

    @property
    def is_closed(self) -> bool:
        return self.paused_at is not None or self.tripped_at is not None or self.is_throttled

    def was_paused_after(self, recorded_at: datetime) -> bool:
        """After a restore, it holds only the operations that were recorded by then."""
        return self.paused_at is not None and recorded_at <= self.paused_at


_GATE = f"{', '.join(Gate._fields[:-1])}, {NOW}"
_IS_CLOSED = f"(paused_at IS NOT NULL OR tripped_at IS NOT NULL OR throttled_until > {NOW})"
# Part of a first claim. While it is false, an attempt needs admission, and its ending is counted.
NO_GATE_IS_WATCHED = f"""NOT EXISTS (
    SELECT FROM {{schema}}.gates WHERE name = ANY(ARRAY[
        '{TASK}' || %(task)s::text, '{RATE}' || %(task)s::text, '{RESTORE}' || %(task)s::text
    ]) AND (paused_at IS NOT NULL OR failures > 0 OR throttled_until > {NOW})
)"""
# Part of any other claim, since a pause may come after its checks.
IS_NOT_PAUSED = f"""NOT EXISTS (
    SELECT FROM {{schema}}.gates WHERE name = '{TASK}' || %(task)s::text AND paused_at IS NOT NULL
)"""
LOOK_NOW = f"look_at = {NOW}, revision = g.revision + 1"


def _log(type_: str, source: str) -> str:
    return f"""logged AS (
        INSERT INTO {{schema}}.events (type, key, data)
        SELECT '{type_}', task, jsonb_build_object('task', task) || %(data)s::text::jsonb
        FROM (SELECT DISTINCT substr(name, strpos(name, ':') + 1) FROM {source}) changed(task)
    )"""


_READ = Statement(
    f"SELECT {_GATE} FROM {{schema}}.gates WHERE name = ANY({opaque('names', 'text[]')})"
)
_IN_FORCE = Statement(f"""
    SELECT {_GATE} FROM (
        (SELECT * FROM {{schema}}.gates WHERE name > '{RESTORE}' AND {_IS_CLOSED})
        UNION ALL (
            SELECT * FROM {{schema}}.gates
            WHERE look_at IS NOT NULL AND starts_with(name, '{RATE}')
            ORDER BY look_at DESC LIMIT %(limit)s::int
        )
    ) g
""")

_PAUSE = Statement(f"""
    WITH paused AS (
        INSERT INTO {{schema}}.gates AS g (name, paused_at, paused_by)
        VALUES (%(name)s::text, {NOW}, %(by)s::text)
        ON CONFLICT (name) DO UPDATE SET paused_at = {NOW}, paused_by = excluded.paused_by
        WHERE g.paused_at IS NULL RETURNING name
    ), {_log("task.held", "paused")}
    SELECT 1 FROM paused
""")
_RESUME = Statement(f"""
    WITH resumed AS (
        UPDATE {{schema}}.gates g SET paused_at = NULL, paused_by = NULL, failures = 0,
            tripped_at = NULL, released_at = NULL, is_relapse = false, {LOOK_NOW}
        WHERE name = ANY(%(names)s::text[]) AND (paused_at IS NOT NULL OR tripped_at IS NOT NULL)
        RETURNING name
    ), {_log("task.released", "resumed")}
    SELECT {WAKE_RELAYS}::text FROM resumed LIMIT 1
""")

_COUNT_FAILURE = Statement(f"""
    INSERT INTO {{schema}}.gates AS g (name, failures) VALUES (%(name)s::text, 1)
    ON CONFLICT (name) DO UPDATE SET failures = least(g.failures + 1, 1000000000)
    RETURNING {_GATE}
""")
_TRIP = Statement(f"""
    WITH tripped AS (
        UPDATE {{schema}}.gates g SET tripped_at = {NOW}, probes = 0, most = %(least)s::int,
            probe_at = {after("%(delay)s::float8")}, is_relapse = %(is_relapse)s::bool, {LOOK_NOW}
        WHERE name = %(name)s::text AND tripped_at IS NULL AND failures >= %(least)s::int
        RETURNING name
    ), {_log("task.held", "tripped")}
    SELECT 1 FROM tripped
""")
_TAKE_PROBE = Statement(f"""
    UPDATE {{schema}}.gates SET probes = probes + 1, probe_at = {after("%(delay)s::float8")}
    WHERE name = %(name)s::text AND probes = %(probes)s::int AND probe_at <= {NOW} RETURNING 1
""")
_RESET = Statement(f"""
    WITH before AS (
        SELECT name, tripped_at IS NOT NULL AS had_tripped FROM {{schema}}.gates
        WHERE name = %(name)s::text AND failures > 0 FOR UPDATE
    ), released AS (
        UPDATE {{schema}}.gates g SET failures = 0, tripped_at = NULL, released_at = {NOW},
            needed_until = {after("%(remember)s::float8")}, {LOOK_NOW}
        WHERE name = (SELECT name FROM before WHERE had_tripped) RETURNING name
    ), counted AS (
        UPDATE {{schema}}.gates SET failures = 0
        WHERE name = (SELECT name FROM before WHERE NOT had_tripped)
    ), {_log("task.released", "released")}
    SELECT {WAKE_RELAYS}::text FROM released
""")

_THROTTLE = Statement(f"""
    INSERT INTO {{schema}}.gates AS g (name, throttled_until, look_at)
    VALUES (%(name)s::text, {after("%(seconds)s::float8")}, {after("%(seconds)s::float8")})
    ON CONFLICT (name) DO UPDATE SET revision = g.revision + 1,
        throttled_until = greatest(g.throttled_until, excluded.throttled_until),
        look_at = greatest(g.throttled_until, excluded.throttled_until)
""")

# Whoever takes a look has the gate for a while. If it dies, another looks after that.
_TAKE_LOOKS = Statement(f"""
    UPDATE {{schema}}.gates SET look_at = {after("%(lease)s::float8")}
    WHERE name = ANY(ARRAY(
        SELECT name FROM {{schema}}.gates WHERE look_at <= {NOW}
        ORDER BY look_at LIMIT %(limit)s::int FOR UPDATE SKIP LOCKED
    )) AND {NEED_NOT_BE_DURABLE} RETURNING {_GATE}
""")
_LOOK_AGAIN = Statement(f"""
    UPDATE {{schema}}.gates SET look_at = %(at)s::timestamptz
    WHERE name = %(name)s::text AND revision = %(revision)s::bigint AND {NEED_NOT_BE_DURABLE}
""")
NEXT_LOOK = f"""(
    SELECT extract(epoch FROM min(look_at) - {NOW})::float8 FROM {{schema}}.gates
    WHERE look_at IS NOT NULL
)"""

_CHANGE_RATE = Statement(f"""
    UPDATE {{schema}}.gates g SET most = %(most)s::int, period = %(period)s::float8,
        rate_by = CASE WHEN %(most)s::int IS NOT NULL THEN rate_by END,
        rate_until = CASE WHEN %(most)s::int IS NOT NULL THEN rate_until END, {LOOK_NOW}
    WHERE name = ANY(ARRAY(
        SELECT name FROM {{schema}}.gates WHERE look_at IS NOT NULL AND rate_by = %(task)s::text
        FOR UPDATE SKIP LOCKED
    )) RETURNING {WAKE_RELAYS}::text
""")

_DELETE_IDLE = Statement(f"""
    WITH page AS MATERIALIZED (
        SELECT name FROM {{schema}}.gates WHERE name > %(after)s::text
        ORDER BY name LIMIT %(limit)s::int
    ), deleted AS (
        DELETE FROM {{schema}}.gates WHERE name = ANY(ARRAY(
            SELECT name FROM {{schema}}.gates g WHERE name = ANY(ARRAY(SELECT name FROM page))
                AND look_at IS NULL AND failures = 0 AND needed_until < {NOW}
                AND {_IS_CLOSED} IS NOT TRUE AND NOT EXISTS (
                    SELECT FROM {{schema}}.outbox WHERE gate = g.name OFFSET 0
                )
            FOR UPDATE SKIP LOCKED
        ))
    ), outdated AS (
        DELETE FROM {{schema}}.starts WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {{schema}}.starts WHERE needed_until < {NOW}
            ORDER BY needed_until LIMIT 10 * %(limit)s::int FOR UPDATE SKIP LOCKED
        ))
    )
    SELECT max(name), count(*), (
        SELECT jsonb_agg(DISTINCT jsonb_build_array(rate_by, most, period))::text
        FROM {{schema}}.gates WHERE name = ANY(ARRAY(SELECT name FROM page))
            AND (look_at IS NOT NULL AND rate_by IS NOT NULL) IS TRUE
    ) FROM page
""")


def read(executor: Executor, names: Collection[str]) -> dict[str, Gate]:
    return {row[0]: Gate(*row) for row in executor.run(_READ, names=list(names))}


def in_force(executor: Executor, most_rate_keys: int) -> list[Gate]:
    """Every task that is held, and some of the rate keys that hold something or are throttled."""
    return [Gate(*row) for row in executor.run(_IN_FORCE, limit=most_rate_keys)]


def pause(executor: Executor, task: str, by: str) -> bool:
    data = json.dumps({"reason": "paused", "by": by})
    return bool(executor.run(_PAUSE, name=TASK + task, by=by, data=data))


def resume(executor: Executor, task: str, by: str) -> bool:
    data = json.dumps({"reason": "resumed", "by": by})
    return bool(executor.run(_RESUME, names=[TASK + task, RESTORE + task], data=data))


def lift(executor: Executor, name: str) -> None:
    executor.run(_RESUME, names=[name], data=json.dumps({"reason": "restore"}))


def count_failure(executor: Executor, task: str) -> Gate:
    return Gate(*executor.run(_COUNT_FAILURE, name=TASK + task)[0])


def trip(executor: Executor, gate: Gate, least: int, delay: float, *, is_relapse: bool) -> bool:
    data = json.dumps({"reason": "breaker", "failures": gate.failures})
    fields = {"least": least, "delay": delay, "is_relapse": is_relapse}
    return bool(executor.run(_TRIP, name=gate.name, data=data, **fields))


def take_probe(executor: Executor, seen: Gate, next_in: float) -> bool:
    return bool(executor.run(_TAKE_PROBE, name=seen.name, probes=seen.probes, delay=next_in))


def reset(executor: Executor, task: str, remember: float) -> bool:
    """Ends the row of failures. True if the breaker was holding the task."""
    data = json.dumps({"reason": "breaker"})
    return bool(executor.run(_RESET, name=TASK + task, remember=remember, data=data))


def throttle(executor: Executor, name: str, seconds: float) -> None:
    executor.run(_THROTTLE, name=name, seconds=seconds)


def take_looks(executor: Executor, limit: int, lease: float) -> list[Gate]:
    return [Gate(*row) for row in executor.run(_TAKE_LOOKS, limit=limit, lease=lease)]


def look_again(executor: Executor, seen: Gate, at: datetime | None) -> None:
    """Unless somebody has asked for a look meanwhile."""
    executor.run(_LOOK_AGAIN, name=seen.name, revision=seen.revision, at=at)


def change_rate(executor: Executor, task: str, most: int | None, period: float | None) -> None:
    """Of the gates that hold messages by this task's rate."""
    executor.run(_CHANGE_RATE, task=task, most=most, period=period)


def delete_idle(
    executor: Executor, after_name: str, limit: int
) -> tuple[str, list[tuple[str, int, float]]]:
    """With starts that no longer count.

    Returns where to go on, and the rates by which this page holds messages, each with its task.
    """
    [(last, count, rates)] = executor.run(_DELETE_IDLE, after=after_name, limit=limit)
    return str(last) if count == limit else "", json.loads(rates or "[]")
