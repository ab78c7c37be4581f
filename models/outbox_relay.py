"""The statements that send messages, and find the lost ones. None waits for a lock."""

import json
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple

from .liveness.holders import ALIVE
from .operations import CONCLUDED
from .outbox import (
    DUE,
    IS_DUE,
    LINE,
    LINES,
    MAY_BE_PACKED,
    OLDEST_FIRST,
    PARKED,
    SENT,
    SENT_AT,
    SENT_LINE,
    TAKEN,
    Message,
    Outgoing,
    Ticket,
)
from .payload import Payload
from .postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_RELAYS,
    Executor,
    Row,
    Statement,
    after,
    opaque,
)
from .seats import IN_LINE, first_in_line


def _update(assignments: str, chosen: str) -> str:
    """Going by `ctid` saves a second search. A row that changes meanwhile is skipped as well."""
    return f"""
        UPDATE {{schema}}.outbox SET {assignments}
        WHERE ctid = ANY(ARRAY(
            SELECT m.ctid FROM {{schema}}.outbox m {chosen} FOR UPDATE OF m SKIP LOCKED
        )) AND {NEED_NOT_BE_DURABLE}
    """


_IDS = opaque("ids", "bigint[]")
# A worker may have redirected the row since the relay took it.
_STILL_OURS = f"""
    WHERE id = ANY({_IDS}) AND state IS NOT DISTINCT FROM {TAKEN}
        AND since IS NOT DISTINCT FROM %(taken_at)s::timestamptz
"""
_OF_FIRST_CALLERS = "AND ((key, task_id) IN (SELECT key, task_id FROM behind)) IS TRUE"
# Its age puts it ahead of the backlog that it has waited behind already.
_RESEND = f"state = {DUE}, since = created_at, holder = NULL, resends = resends + 1"
_HAS_LEFT = f"state = {TAKEN}, since = {NOW}"
_OUTGOING = f"""id, key, revision = 1 AND resends = 0 AND sent_at IS NULL, {MAY_BE_PACKED},
    task, task_id, queue, envelope, body_type, body"""

_TAKE = Statement(f"""
    WITH {LINES}, oldest AS MATERIALIZED (
        SELECT * FROM lines, LATERAL (
            SELECT ctid AS place, id, since, octet_length(body) + octet_length(envelope) AS size
            FROM {{schema}}.outbox WHERE {IS_DUE} AND {LINE} = name AND since <= {NOW}
            ORDER BY {LINE}, since, id + 0
            LIMIT least(%(limit)s::int, coalesce(
                ({opaque("rooms", "text")}::jsonb ->> name)::int, %(other_room)s::int
            ))
            FOR UPDATE SKIP LOCKED
        ) m ORDER BY since, id LIMIT %(limit)s::int
    ), chosen AS MATERIALIZED (
        SELECT * FROM (
            SELECT place, since, sum(size) OVER (ORDER BY since, id) - size AS before FROM oldest
        ) m WHERE before < %(most_bytes)s::bigint
    )
    UPDATE {{schema}}.outbox SET state = {TAKEN}, since = {NOW}, holder = NULL, marked_at = NULL
    WHERE ctid = ANY(ARRAY(SELECT place FROM chosen)) AND {NEED_NOT_BE_DURABLE}
    RETURNING {_OUTGOING}, {LINE}, since, (SELECT min(since) FROM chosen),
        (SELECT count(*) FROM oldest) > (SELECT count(*) FROM chosen)
""")
_TAKE_FOR_MARKER = Statement(
    _update(f"marked_at = {NOW}", f"WHERE id = ANY({_IDS})") + f"RETURNING {_OUTGOING}"
)

_MARK_SENT = Statement(
    _update(
        f"""state = {SENT}, queue = %(queue)s::text, line = %(line)s::text, sent_at = {NOW},
        epoch = %(epoch)s::text""",
        _STILL_OURS,
    )
)
# They keep their age, which is what tells that the outbox is stuck.
_PUT_BACK = Statement(_update(f"state = {DUE}, since = %(due_since)s::timestamptz", _STILL_OURS))
_MARK_REFUSED = Statement(
    _update(
        f"""state = {DUE}, failures = failures + 1, error = %(error)s::text,
        since = {after("least(2 ^ least(failures, 10), %(longest)s::float8)")}""",
        _STILL_OURS,
    )
)
_DELETE = Statement(f"DELETE FROM {{schema}}.outbox WHERE id = ANY({_IDS})")

_NOTE_QUEUE_EMPTY = Statement(
    _update(
        _HAS_LEFT,
        f"""WHERE state = {SENT} AND queue = %(queue)s::text AND {SENT_AT} <= %(at)s::timestamptz
        {OLDEST_FIRST}""",
    )
)
_NOTE_BROKER_LOST = Statement(
    _update(_HAS_LEFT, f"WHERE state = {SENT} AND epoch <> %(epoch)s::text {OLDEST_FIRST}")
)
_ARRIVED = f"({opaque('arrivals', 'text')}::jsonb -> {SENT_LINE})"
_NOTE_OVERTAKEN = Statement(
    _update(
        _HAS_LEFT,
        f"""WHERE state = {SENT} AND since <= {opaque("latest", "timestamptz")} AND (
            {SENT_AT} < ({_ARRIVED} ->> 0)::timestamptz
            OR since = ({_ARRIVED} ->> 0)::timestamptz AND id < ({_ARRIVED} ->> 1)::bigint
        )""",
    )
)

_PATIENCE_AGO = after("-%(patience)s::float8")
_BACKED_OFF = after("-%(patience)s::float8 * 2 ^ least(greatest(m.resends - 3, 0), 8)")
_RESEND_ABANDONED = Statement(
    _update(
        _RESEND,
        f"""WHERE state = {TAKEN}
            -- Every worker that lives has said since then what it holds.
            AND since < least({_PATIENCE_AGO}, (
                SELECT min(reported_at) - make_interval(secs => %(patience)s::float8 / 3) {ALIVE}
            ))
            AND NOT coalesce(holder = ANY(ARRAY(SELECT id {ALIVE})), false) AND NOT coalesce((
            -- A running attempt is the sweeper's business, and one that has just ended is still
            -- being answered. An answer that keeps failing is tried less and less often.
            SELECT o.state = 'running' OR o.updated_at > {_PATIENCE_AGO}
                OR {CONCLUDED} AND m.since > {_BACKED_OFF}
            FROM {{schema}}.operations o WHERE o.key = m.key
        ), false) {OLDEST_FIRST}""",
    )
    + f"RETURNING {LINE}, {WAKE_RELAYS}::text"
)

_UNPARK = Statement(
    _update(
        f"state = {DUE}, since = {NOW}",
        f"""WHERE key = %(key)s::text AND task_id = %(task_id)s::text
            AND state IS NOT DISTINCT FROM {PARKED}""",
    )
    + f"RETURNING {WAKE_RELAYS}::text"
)

_SEATS = opaque("concurrency_limit", "int")
# One that has waited or run before is due because its turn has come. With one seat, it may also
# have come back from a pack.
_PARK_BEHIND_OTHERS = Statement(f"""
    WITH fresh AS MATERIALIZED (
        SELECT key, task_id, lane, id FROM {{schema}}.operations
        WHERE key = ANY({opaque("keys", "text[]")}) AND revision = 1
            AND (lane_limit IS NULL OR {_SEATS} = 1)
        FOR UPDATE SKIP LOCKED
    ), last_to_go AS MATERIALIZED (
        SELECT name, (
            SELECT id FROM {first_in_line("shared.name", _SEATS)} first
            ORDER BY id OFFSET {_SEATS} - 1
        ) FROM (SELECT DISTINCT lane FROM fresh) shared(name)
    ), behind AS (
        SELECT fresh.* FROM fresh JOIN last_to_go ON name = lane AND last_to_go.id < fresh.id
    ), waiting AS (
        UPDATE {{schema}}.operations SET lane_limit = %(concurrency_limit)s::int, {IN_LINE}
        WHERE key = ANY(ARRAY(SELECT key FROM behind))
    ), parked AS (
        {_update(f"state = {PARKED}, since = {NOW}", _STILL_OURS + _OF_FIRST_CALLERS)}
        RETURNING id
    )
    SELECT ARRAY(SELECT id FROM parked), ARRAY(SELECT DISTINCT lane FROM behind)
""")

# Of each first in line, those that follow it for as long as they are like it and may be packed.
# Without a free seat they would all be turned back, and so would those after a gap. That is why
# this goes by `id`, which also finds a row that another relay has just parked.
_TAKE_ALONG = Statement(f"""
    WITH heads AS MATERIALIZED (
        SELECT id AS head, key AS its_key, task AS its_task, queue AS its_queue, name
        FROM {{schema}}.outbox m, LATERAL (
            SELECT lane FROM {{schema}}.operations
            WHERE key = m.key AND task_id = m.task_id COLLATE "C" LIMIT 1
        ) o(name)
        WHERE id = ANY({_IDS}) AND (
            SELECT count(*) FROM {{schema}}.operations WHERE lane = name AND slot IS NOT NULL
        ) = 0
    ), in_line AS MATERIALIZED (
        SELECT head, m.id, size, first_value(waiting.key) OVER so_far = its_key
            AND bool_and(waiting.key = its_key OR m.id IS NOT NULL) OVER so_far AS follows
        FROM heads, LATERAL {first_in_line("name", opaque("most", "int"))} waiting
        LEFT JOIN LATERAL (
            SELECT id, octet_length(body) + octet_length(envelope) AS size FROM {{schema}}.outbox
            WHERE key = waiting.key AND task_id = waiting.task_id AND (
                (state = {PARKED} OR state = {DUE} AND since <= {NOW} AND gate IS NULL)
                AND {MAY_BE_PACKED} AND (task, queue) IS NOT DISTINCT FROM (its_task, its_queue)
            ) IS TRUE
            FOR UPDATE SKIP LOCKED
        ) m ON true
        WINDOW so_far AS (PARTITION BY head ORDER BY waiting.id)
    ), chosen AS MATERIALIZED (
        SELECT * FROM (
            SELECT head, id, sum(size) OVER (ORDER BY id) AS bytes FROM in_line
            WHERE follows AND id IS NOT NULL
        ) m WHERE bytes <= %(most_bytes)s::bigint
    ), taken AS (
        UPDATE {{schema}}.outbox
        SET state = {TAKEN}, since = %(taken_at)s::timestamptz, holder = NULL, marked_at = NULL
        WHERE id = ANY(ARRAY(SELECT id FROM chosen)) AND {NEED_NOT_BE_DURABLE}
        RETURNING {_OUTGOING}
    )
    SELECT taken.*, head, name FROM taken JOIN chosen USING (id) JOIN heads USING (head)
""")


class Taken(NamedTuple):
    messages: list[Outgoing]
    lines: dict[int, str]  # by id
    at: datetime
    due_since: datetime  # of the oldest
    left_some: bool  # for their size


class Rooms(NamedTuple):
    by_line: Mapping[str, int]
    in_any_other: int


def take(executor: Executor, limit: int, most_bytes: int, rooms: Rooms) -> Taken | None:
    """The oldest that are due, and of each line no more than it has room for."""
    bounds = {"rooms": json.dumps(rooms.by_line), "other_room": rooms.in_any_other}
    rows = sorted(executor.run(_TAKE, limit=limit, most_bytes=most_bytes, **bounds))
    if not rows:
        return None
    return Taken(list(map(_outgoing, rows)), {row[0]: row[10] for row in rows}, *rows[0][11:])


def take_along(
    executor: Executor, taken: Taken, heads: list[Outgoing], most: int, most_bytes: int
) -> tuple[Taken, dict[int, str]]:
    """With them; and the concurrency key of each, and of each head that has any."""
    rows = executor.run(
        _TAKE_ALONG,
        ids=[head.id for head in heads],
        most=most,
        most_bytes=most_bytes,
        taken_at=taken.at,
    )
    messages = sorted([*taken.messages, *map(_outgoing, rows)])
    lines = {**taken.lines, **{row[0]: taken.lines[row[10]] for row in rows}}
    keys = {id_: row[11] for row in rows for id_ in (row[0], row[10])}
    return taken._replace(messages=messages, lines=lines), keys


def take_for_marker(executor: Executor, id_: int) -> Outgoing | None:
    return next(map(_outgoing, executor.run(_TAKE_FOR_MARKER, ids=[id_])), None)


def _outgoing(row: Row) -> Outgoing:
    return Outgoing(
        row[0], row[1], row[2], row[3], Message(row[4], row[5], row[6], row[7], Payload(*row[8:10]))
    )


def mark_sent(
    executor: Executor,
    taken: Taken,
    ids: list[int],
    queue: str | None,
    line: str,
    epoch: str | None,
) -> None:
    executor.run(_MARK_SENT, ids=ids, taken_at=taken.at, queue=queue, line=line, epoch=epoch)


def mark_refused(executor: Executor, taken: Taken, id_: int, error: str, longest: float) -> None:
    executor.run(_MARK_REFUSED, ids=[id_], taken_at=taken.at, error=error, longest=longest)


def park_behind_others(
    executor: Executor, taken: Taken, rows: list[Outgoing], concurrency_limit: int
) -> tuple[list[int], list[str]]:
    """Parks those for which no seat will be left. Returns their ids and concurrency keys."""
    [(ids, concurrency_keys)] = executor.run(
        _PARK_BEHIND_OTHERS,
        ids=[row.id for row in rows],
        keys=[row.key for row in rows],
        taken_at=taken.at,
        concurrency_limit=concurrency_limit,
    )
    return ids, concurrency_keys


def put_back(executor: Executor, taken: Taken) -> None:
    ids = [row.id for row in taken.messages]
    executor.run(_PUT_BACK, ids=ids, taken_at=taken.at, due_since=taken.due_since)


def delete(executor: Executor, ids: list[int]) -> None:
    executor.run(_DELETE, ids=ids)


def note_queue_empty(executor: Executor, queue: str, at: datetime, limit: int) -> None:
    """`at` was read before the queue was."""
    executor.run(_NOTE_QUEUE_EMPTY, queue=queue, at=at, limit=limit)


def note_broker_lost(executor: Executor, epoch: str, limit: int) -> None:
    executor.run(_NOTE_BROKER_LOST, epoch=epoch, limit=limit)


def note_overtaken(executor: Executor, tickets: Collection[Ticket]) -> None:
    """Takes the latest ticket of each line."""
    arrivals = {line: (taken_at.isoformat(), first_id) for taken_at, first_id, line in tickets}
    executor.run(_NOTE_OVERTAKEN, arrivals=json.dumps(arrivals), latest=max(tickets).taken_at)


def resend_abandoned(executor: Executor, patience: float, limit: int) -> list[str]:
    """The line of each."""
    return [line for line, _ in executor.run(_RESEND_ABANDONED, patience=patience, limit=limit)]


def unpark(executor: Executor, key: str, task_id: str) -> None:
    executor.run(_UNPARK, key=key, task_id=task_id)
