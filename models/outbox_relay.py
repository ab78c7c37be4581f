"""The relay's statements on the outbox table. None of them waits for a lock."""

from datetime import datetime
from typing import NamedTuple

from .operations import CONCLUDED
from .outbox import WAITING_FOR_SEAT, Message, Outgoing
from .payload import Payload
from .postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_RELAYS,
    Executor,
    Statement,
    after,
    opaque,
)


def _update(assignments: str, chosen: str) -> str:
    """Going by `ctid` saves a second search. A row that changes meanwhile is skipped as well."""
    return f"""
        UPDATE {{schema}}.outbox SET {assignments}
        WHERE ctid = ANY(ARRAY(
            SELECT m.ctid FROM {{schema}}.outbox m {chosen} FOR UPDATE OF m SKIP LOCKED
        )) AND {NEED_NOT_BE_DURABLE}
    """


_OLDEST_FIRST = "ORDER BY m.state, m.since, m.id + 0 LIMIT %(limit)s::int"
_IDS = opaque("ids", "bigint[]")
# A worker may have redirected the row since the relay took it.
_STILL_OURS = f"""
    WHERE id = ANY({_IDS}) AND state IS NOT DISTINCT FROM 'taken'
        AND since IS NOT DISTINCT FROM %(taken_at)s::timestamptz
"""
_OF_FIRST_CALLERS = "AND ((key, task_id) IN (SELECT key, task_id FROM behind)) IS TRUE"
_RESEND = f"state = 'due', since = {NOW}, resends = resends + 1"

_TAKE = Statement(
    _update(
        f"state = 'taken', since = {NOW}", f"WHERE state = 'due' AND since <= {NOW} {_OLDEST_FIRST}"
    )
    + """RETURNING id, key, revision = 1 AND resends = 0, task, task_id, queue, envelope,
        body_type, body, since"""
)

_MARK_SENT = Statement(
    _update("state = 'sent', queue = %(queue)s::text, epoch = %(epoch)s::text", _STILL_OURS)
)
_PUT_BACK = Statement(_update("state = 'due'", _STILL_OURS))
_MARK_REFUSED = Statement(
    _update(
        f"""state = 'due', failures = failures + 1, error = %(error)s::text,
        since = {after("least(2 ^ least(failures, 10), %(longest)s::float8)")}""",
        _STILL_OURS,
    )
)
_DELETE = Statement(f"DELETE FROM {{schema}}.outbox WHERE id = ANY({_IDS})")

_NEXT_DUE = Statement(f"""
    SELECT extract(epoch FROM since - {NOW})::float8 FROM {{schema}}.outbox m
    WHERE state = 'due' ORDER BY state, since LIMIT 1
""")

_SENT_BY_QUEUE = Statement("""
    SELECT queue, count(*), count(*) FILTER (WHERE epoch <> %(epoch)s::text)
    FROM {schema}.outbox WHERE state = 'sent' GROUP BY queue
""")

_NOTE_LEFT_BROKER = Statement(
    _update(
        f"state = 'taken', since = {NOW}",
        f"WHERE state = 'sent' AND queue = %(queue)s::text {_OLDEST_FIRST}",
    )
)
_NOTE_BROKER_LOST = Statement(
    _update(
        f"state = 'taken', since = {NOW}",
        f"WHERE state = 'sent' AND epoch <> %(epoch)s::text {_OLDEST_FIRST}",
    )
)
_NOTE_OVERDUE = Statement(
    _update(
        f"state = 'taken', since = {NOW}",
        f"""WHERE state = 'sent' AND since < {after("-%(age)s::float8")}
            AND since < {after("-%(age)s::float8 * 2 ^ least(resends, 10)")} {_OLDEST_FIRST}""",
    )
)

_BACKED_OFF = after("-%(patience)s::float8 * 2 ^ least(greatest(m.resends - 3, 0), 8)")
_RESEND_ABANDONED = Statement(
    _update(
        _RESEND,
        f"""WHERE state = 'taken' AND since < {after("-%(patience)s::float8")} AND NOT coalesce((
            -- A running attempt is the sweeper's business, and one that has just ended is still
            -- being answered. An answer that keeps failing is tried less and less often.
            SELECT o.state = 'running' OR o.updated_at > {after("-%(patience)s::float8")}
                OR {CONCLUDED} AND m.since > {_BACKED_OFF}
            FROM {{schema}}.operations o WHERE o.key = m.key
        ), false) {_OLDEST_FIRST}""",
    )
    + f"RETURNING {WAKE_RELAYS}::text"
)

_UNPARK = Statement(
    _update(
        f"state = 'due', since = {NOW}",
        """WHERE key = %(key)s::text AND task_id = %(task_id)s::text
            AND state IS NOT DISTINCT FROM 'parked'""",
    )
    + f"RETURNING {WAKE_RELAYS}::text"
)

# One that has waited or run before is due because its turn has come.
_PARK_BEHIND_OTHERS = Statement(f"""
    WITH fresh AS MATERIALIZED (
        SELECT key, task_id, lane, id FROM {{schema}}.operations
        WHERE key = ANY({opaque("keys", "text[]")}) AND revision = 1 AND lane_limit IS NULL
        FOR UPDATE SKIP LOCKED
    ), last_to_go AS MATERIALIZED (
        SELECT name, (
            SELECT id {WAITING_FOR_SEAT} OFFSET {opaque("concurrency_limit", "int")} - 1 LIMIT 1
        ) FROM (SELECT DISTINCT lane FROM fresh) concurrency_keys(name)
    ), behind AS (
        SELECT fresh.* FROM fresh JOIN last_to_go ON name = lane AND last_to_go.id < fresh.id
    ), waiting AS (
        UPDATE {{schema}}.operations SET lane_limit = %(concurrency_limit)s::int
        WHERE key = ANY(ARRAY(SELECT key FROM behind))
    ), parked AS (
        {_update(f"state = 'parked', since = {NOW}", _STILL_OURS + _OF_FIRST_CALLERS)}
        RETURNING id
    )
    SELECT ARRAY(SELECT id FROM parked), ARRAY(SELECT DISTINCT lane FROM behind)
""")

_PARKED = Statement(f"""
    SELECT m.since, m.id, m.key, o.key IS NULL OR {CONCLUDED}, o.lane
    FROM (
        SELECT since, id, key FROM {{schema}}.outbox m
        WHERE state = 'parked' AND (state, since, id + 0) > (
            'parked', coalesce(%(since)s::timestamptz, '-infinity'), %(id)s::bigint
        )
        {_OLDEST_FIRST}
    ) m LEFT JOIN LATERAL (
        SELECT * FROM {{schema}}.operations WHERE key = m.key LIMIT 1
    ) o ON true
    ORDER BY m.since, m.id
""")


class Batch(NamedTuple):
    messages: list[Outgoing]
    taken_at: datetime | None


class Parked(NamedTuple):
    since: datetime
    id: int
    key: str
    can_go: bool
    concurrency_key: str | None


def take(executor: Executor, limit: int) -> Batch:
    rows = sorted(executor.run(_TAKE, limit=limit))
    messages = [
        Outgoing(row[0], row[1], row[2], Message(*row[3:7], body=Payload(row[7], row[8])))  # type: ignore[misc]
        for row in rows
    ]
    return Batch(messages, rows[0][9] if rows else None)


def mark_sent(
    executor: Executor, batch: Batch, ids: list[int], queue: str | None, epoch: str | None
) -> None:
    executor.run(_MARK_SENT, ids=ids, taken_at=batch.taken_at, queue=queue, epoch=epoch)


def mark_refused(executor: Executor, batch: Batch, id_: int, error: str, longest: float) -> None:
    executor.run(_MARK_REFUSED, ids=[id_], taken_at=batch.taken_at, error=error, longest=longest)


def park_behind_others(
    executor: Executor, batch: Batch, rows: list[Outgoing], concurrency_limit: int
) -> tuple[list[int], list[str]]:
    """Parks those for which no seat will be left. Returns their ids and concurrency keys."""
    [(ids, concurrency_keys)] = executor.run(
        _PARK_BEHIND_OTHERS,
        ids=[row.id for row in rows],
        keys=[row.key for row in rows],
        taken_at=batch.taken_at,
        concurrency_limit=concurrency_limit,
    )
    return ids, concurrency_keys


def put_back(executor: Executor, batch: Batch) -> None:
    executor.run(_PUT_BACK, ids=[row.id for row in batch.messages], taken_at=batch.taken_at)


def delete(executor: Executor, ids: list[int]) -> None:
    executor.run(_DELETE, ids=ids)


def seconds_until_due(executor: Executor) -> float | None:
    rows = executor.run(_NEXT_DUE)
    return float(rows[0][0]) if rows else None


def sent_by_queue(executor: Executor, epoch: str | None) -> list[tuple[str | None, int, int]]:
    """For each queue: how many were sent, and how many of those in another epoch."""
    return [(queue, sent, old) for queue, sent, old in executor.run(_SENT_BY_QUEUE, epoch=epoch)]


def note_left_broker(executor: Executor, queue: str, limit: int) -> None:
    executor.run(_NOTE_LEFT_BROKER, queue=queue, limit=limit)


def note_broker_lost(executor: Executor, epoch: str, limit: int) -> None:
    executor.run(_NOTE_BROKER_LOST, epoch=epoch, limit=limit)


def note_overdue(executor: Executor, age: float, limit: int) -> None:
    executor.run(_NOTE_OVERDUE, age=age, limit=limit)


def resend_abandoned(executor: Executor, patience: float, limit: int) -> int:
    return len(executor.run(_RESEND_ABANDONED, patience=patience, limit=limit))


def unpark(executor: Executor, key: str, task_id: str) -> None:
    executor.run(_UNPARK, key=key, task_id=task_id)


def parked_after(executor: Executor, last: Parked | None, limit: int) -> list[Parked]:
    since, id_ = (last.since, last.id) if last else (None, 0)
    return [Parked(*row) for row in executor.run(_PARKED, since=since, id=id_, limit=limit)]
