"""Holding messages at a gate, and letting them through. They stay in the outbox meanwhile."""

import json
from collections.abc import Mapping
from datetime import datetime
from enum import Enum
from typing import NamedTuple

from ..operations import Record
from ..outbox import DUE, HELD, IS_HELD, PACK_AGAIN, SENT, TAKEN
from ..postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_RELAYS,
    Executor,
    Statement,
    after,
    opaque,
)
from .gates import LOOK_NOW


class Obstruction(NamedTuple):
    """A gate, with the rate by which it lets messages through, if it has one."""

    gate: str
    most: int | None = None
    period: float | None = None


class End(Enum):
    """Of the line at a gate. Each is a condition and an order."""

    OLDEST = "ORDER BY id + 0"
    NEWEST = "ORDER BY id + 0 DESC"
    ANYWHERE = "AND id + 0 >= (SELECT somewhere FROM line) ORDER BY id + 0"


_AT_GATE = f"gate = %(gate)s::text AND {IS_HELD} = 1"
_LONG_AGO = after("-%(within)s::float8")
_HOLDING = f"state = {HELD}, since = {NOW}, holder = NULL, failures = 0, error = NULL"

# It stands before newer ones that are due, such as a backlog that has yet to be held. It is never
# made older than the oldest of them, whose age tells whether the outbox is stuck.
_BY_ITS_AGE = f"""greatest(created_at, least({NOW}, (
    SELECT since FROM {{schema}}.outbox WHERE state = {DUE} ORDER BY state, since LIMIT 1
)))"""


def _asking_for_a_look(source: str) -> str:
    return f"""
        INSERT INTO {{schema}}.gates AS g (name, most, period, look_at)
        SELECT DISTINCT ON (gate) gate, most, period, {NOW} FROM {source} ORDER BY gate
        ON CONFLICT (name) DO UPDATE SET {LOOK_NOW}, (most, period, rate_by) = (
            SELECT CASE WHEN stays THEN g.most ELSE excluded.most END,
                CASE WHEN stays THEN g.period ELSE excluded.period END,
                CASE WHEN stays THEN g.rate_by END
            FROM (SELECT excluded.most IS NULL OR g.rate_until > {NOW}) in_force(stays)
        )
    """


_HOLD = Statement(f"""
    WITH held AS (
        UPDATE {{schema}}.outbox SET {_HOLDING}, {PACK_AGAIN}, gate = %(gate)s::text
        WHERE key = %(key)s::text AND task_id = %(task_id)s::text AND revision <= %(revision)s::int
        RETURNING gate, %(most)s::int AS most, %(period)s::float8 AS period
    ) {_asking_for_a_look("held")} RETURNING {WAKE_RELAYS}::text
""")

# Only a message that would start an attempt is held. Another carries an answer.
_HOLD_TAKEN = Statement(f"""
    WITH given AS MATERIALIZED (
        SELECT m.place, it ->> 1 AS gate, (it ->> 2)::int AS most, (it ->> 3)::float8 AS period
        FROM jsonb_array_elements({opaque("held", "text")}::jsonb) it, LATERAL (
            SELECT ctid AS place FROM {{schema}}.outbox m
            WHERE id = (it ->> 0)::bigint AND gate IS DISTINCT FROM it ->> 1
                AND state IS NOT DISTINCT FROM {TAKEN}
                AND since IS NOT DISTINCT FROM %(taken_at)s::timestamptz AND (
                    SELECT o.state = 'pending' AND o.task_id = m.task_id COLLATE "C"
                    FROM {{schema}}.operations o WHERE o.key = m.key
                )
            FOR UPDATE SKIP LOCKED
        ) m
    ), held AS (
        UPDATE {{schema}}.outbox m SET {_HOLDING},
            gate = (SELECT jsonb_object_agg(place::text, gate) FROM given) ->> m.ctid::text
        WHERE ctid = ANY(ARRAY(SELECT place FROM given)) AND {NEED_NOT_BE_DURABLE} RETURNING id
    ), asked AS ({_asking_for_a_look("given")})
    SELECT id FROM held
""")


def _letting_through(end: End) -> Statement:
    ends = [f"(SELECT id FROM {{schema}}.outbox WHERE {_AT_GATE} {it.value} LIMIT 1)" for it in End]
    return Statement(f"""
        WITH line AS MATERIALIZED (
            SELECT first + (random() * (last - first))::bigint AS somewhere
            FROM (SELECT {ends[0]}, {ends[1]}) ends(first, last)
        ), let_through AS (
            UPDATE {{schema}}.outbox SET state = {DUE}, since = {_BY_ITS_AGE}, sent_at = {NOW},
                gate = CASE WHEN %(is_counted)s::bool THEN gate END
            WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM {{schema}}.outbox WHERE {_AT_GATE} {end.value}
                LIMIT %(limit)s::int FOR UPDATE SKIP LOCKED
            )) AND {NEED_NOT_BE_DURABLE} RETURNING 1
        )
        SELECT (SELECT count(*) FROM let_through), (
            SELECT count(*) FROM (
                SELECT FROM {{schema}}.outbox WHERE {_AT_GATE} LIMIT %(limit)s::int + 1
            ) before
        )
    """)


_OLDEST, _NEWEST, _ANYWHERE = map(_letting_through, End)
_LET_THROUGH = dict(zip(End, (_OLDEST, _NEWEST, _ANYWHERE), strict=True))

# Those that find no room in the broker would pile up, and be read at every look. They lose their
# pass, so a relay holds them again when it comes to them.
_ON_THEIR_WAY = Statement(f"""
    WITH lapsed AS (
        UPDATE {{schema}}.outbox SET gate = NULL WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {{schema}}.outbox WHERE gate = %(gate)s::text AND {IS_HELD} = 0
                AND (state = {DUE} AND greatest(since, sent_at) < {_LONG_AGO}) IS TRUE
            FOR UPDATE SKIP LOCKED
        )) AND {NEED_NOT_BE_DURABLE}
    )
    SELECT count(*) FROM {{schema}}.outbox m
    WHERE gate = %(gate)s::text AND {IS_HELD} = 0
        AND (state IN ({DUE}, {SENT}, {TAKEN})
            AND greatest(since, sent_at) BETWEEN {_LONG_AGO} AND {NOW}) IS TRUE
        AND (%(also_running)s::bool
            OR (SELECT state = 'pending' FROM {{schema}}.operations o WHERE o.key = m.key))
""")
_COUNT = Statement(f"""
    SELECT count(*) FROM (SELECT FROM {{schema}}.outbox WHERE {_AT_GATE} LIMIT %(limit)s::int) m
""")


def no_longer_counted(if_any: str) -> str:
    """Part of the statement that takes a start for the operation."""
    return f"""
        UPDATE {{schema}}.outbox SET gate = NULL WHERE id = ANY(ARRAY(
            SELECT id FROM {{schema}}.outbox
            WHERE key = %(key)s::text AND (gate = %(gate)s::text AND state <> {HELD}) IS TRUE
                AND EXISTS (SELECT FROM {if_any})
            FOR UPDATE SKIP LOCKED
        ))
    """


def hold(executor: Executor, seen: Record, at: Obstruction) -> None:
    """Unless the operation has changed since it was seen."""
    executor.run(_HOLD, key=seen.key, task_id=seen.task_id, revision=seen.revision, **at._asdict())


def hold_taken(executor: Executor, by_id: Mapping[int, Obstruction], at: datetime) -> set[int]:
    """For a relay. One that the same gate has just let through is left out."""
    held = json.dumps([(id_, *obstruction) for id_, obstruction in by_id.items()])
    return {id_ for (id_,) in executor.run(_HOLD_TAKEN, held=held, taken_at=at)}


def let_through(
    executor: Executor, gate: str, limit: int, end: End, *, is_counted: bool
) -> tuple[int, bool]:
    """How many, and whether any are left. Those that are counted show in `on_their_way`."""
    [(count, before)] = executor.run(
        _LET_THROUGH[end], gate=gate, limit=limit, is_counted=is_counted
    )
    return count, before > count


def on_their_way(executor: Executor, gate: str, within: float, *, also_running: bool) -> int:
    """Those that were let through and have yet to start, unless that was long ago."""
    fields = {"within": within, "also_running": also_running}
    return int(executor.run(_ON_THEIR_WAY, gate=gate, **fields)[0][0])


def count(executor: Executor, gate: str, limit: int) -> int:
    return int(executor.run(_COUNT, gate=gate, limit=limit)[0][0])
