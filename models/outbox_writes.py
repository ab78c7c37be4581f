"""Adding a message to the outbox, changing its state and deleting it, except at a gate."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from .liveness.holders import ALIVE
from .operations import CONCLUDED, Record
from .outbox import (
    DUE,
    IS_DUE,
    IS_STRANDED,
    KEPT,
    LINE,
    LINES,
    OLDEST_FIRST,
    PARKED,
    SENT,
    SENT_AT,
    SENT_LINE,
    TAKEN,
    WITHDRAWN,
    Held,
    Message,
    Obstacle,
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

# For a message that a worker has taken, or whose operation has gone on without it.
_UNHINDERED = "failures = 0, error = NULL"
_TRIES_FOR_A_NEEDLESS_MESSAGE = 5

# Parts of statements that change an operation, so that it and its message change together.

DELETE_KEPT = f"""
    DELETE FROM {{schema}}.outbox
    WHERE key = ANY(%(keys)s::text[]) AND state IS NOT DISTINCT FROM {KEPT}
"""


def insert_from(source: str, *, since: str, in_hand: str, content: str) -> str:
    """`content` gives the queue, the envelope, the body's type and the body."""
    return f"""
        INSERT INTO {{schema}}.outbox
            (key, task, task_id, state, since, queue, envelope, body_type, body)
        SELECT key, task, task_id, CASE WHEN {in_hand} THEN {TAKEN} ELSE {DUE} END, {since},
            {content}
        FROM {source}
    """


def fill_from(source: str, *, content: str) -> str:
    """For messages that this transaction has inserted without an envelope and a body."""
    return f"""
        UPDATE {{schema}}.outbox SET (envelope, body_type, body) = ({content})
        WHERE id = ANY(ARRAY(
            SELECT (SELECT id FROM {{schema}}.outbox WHERE key = s.key AND task_id = s.task_id)
            FROM {source} s
        ))
    """


def follow(moved: str, *, is_new_revision: bool) -> str:
    """The first caller's message follows its operation. Returns whether it is due."""
    return f"""
        UPDATE {{schema}}.outbox m SET
            state = CASE
                WHEN {moved}.due_at IS NOT NULL THEN {DUE}
                WHEN {moved}.state = 'awaiting_review' THEN {PARKED}
                WHEN %(in_hand)s::bool THEN {TAKEN}
                ELSE {DUE}
            END,
            since = coalesce({moved}.due_at, {NOW}), gate = NULL, {_UNHINDERED}
            {f", revision = {moved}.revision, resends = 0" if is_new_revision else ""}
        FROM {moved} WHERE m.key = %(key)s::text AND m.task_id = {moved}.task_id
        RETURNING m.state = {DUE} AS is_due
    """


def put_off(merged: str) -> str:
    """The message of a debounced run that has taken another call.

    One that stays due is left alone, or under a backlog each call would put a copy in the broker.
    """
    return f"""
        UPDATE {{schema}}.outbox m
        SET state = {DUE}, since = {merged}.due_at, revision = {merged}.revision, gate = NULL
        FROM {merged} WHERE m.key = %(key)s::text AND m.task_id = {merged}.task_id
            AND NOT (%(may_stay)s::bool AND {merged}.due_at <= {NOW})
    """


DELETE_MESSAGE = (
    "DELETE FROM {schema}.outbox WHERE key = %(key)s::text AND task_id = %(task_id)s::text"
)

# Callers' messages

_MESSAGE = """
    %(task)s::text, %(task_id)s::text, %(queue)s::text, %(envelope)s::text, %(body_type)s::text,
    %(body)s::text
"""
_INTO = "{schema}.outbox (key, state, since, task, task_id, queue, envelope, body_type, body)"

_ADD = Statement(f"""
    INSERT INTO {_INTO} VALUES (
        %(key)s::text, {DUE},
        greatest({after("%(delay)s::float8")}, %(not_before)s::text::timestamptz), {_MESSAGE}
    )
    ON CONFLICT (key, task_id) DO NOTHING
    RETURNING {WAKE_RELAYS}::text
""")

# Writing the operation's row orders this against its ending, which then knows to wake it.
_PARK_DUPLICATE = Statement(f"""
    WITH awaited AS (
        UPDATE {{schema}}.operations o SET has_waiters = true
        WHERE key = %(key)s::text AND NOT {CONCLUDED} RETURNING key
    )
    INSERT INTO {_INTO} SELECT key, {PARKED}, {NOW}, {_MESSAGE} FROM awaited
    ON CONFLICT (key, task_id) DO UPDATE
        SET state = {PARKED}, since = excluded.since, resends = 0, {_UNHINDERED}
    RETURNING 1
""")

_AS_SEEN = "key = %(key)s::text AND task_id = %(task_id)s::text AND revision <= %(revision)s::int"

_POSTPONE = Statement(f"""
    UPDATE {{schema}}.outbox SET state = {DUE}, since = {after("%(delay)s::float8")}, {_UNHINDERED}
    WHERE {_AS_SEEN} RETURNING {WAKE_RELAYS}::text
""")

# Redis hands a message to the worker that has waited longest, and they all poll once a second.
# Whole seconds would bring it back to the same worker every time.
_TURN_AWAY = Statement(f"""
    UPDATE {{schema}}.outbox SET state = {DUE}, failures = failures + 1, error = %(error)s::text,
        since = {after("least(2 ^ least(failures, 10), %(longest)s::float8) * (1 - random() / 2)")}
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text AND state IS DISTINCT FROM {KEPT}
    RETURNING {WAKE_RELAYS}::text
""")

# It would only tell its caller of a withdrawal, or it repeats a call that has ended.
_DROP_NEEDLESS = Statement(f"""
    DELETE FROM {{schema}}.outbox m
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text
        AND failures >= {_TRIES_FOR_A_NEEDLESS_MESSAGE} AND (
            SELECT o.state IN ({WITHDRAWN}) OR {CONCLUDED} AND o.task_id <> m.task_id
                AND starts_with(m.error, '{Obstacle.UNREADABLE.preamble}')
            FROM {{schema}}.operations o WHERE o.key = m.key
        )
    RETURNING 1
""")

# The lock orders this against the operation's ending, and the unique index against its message.
# The envelope was lost with the message, so the router finds the queue; a pipeline's run has it.
# As one that is sent again, it travels alone.
_RESTORE = Statement(f"""
    WITH stranded AS MATERIALIZED (
        SELECT * FROM {{schema}}.operations o
        WHERE key = ANY({opaque("keys", "text[]")}) AND arguments IS NOT NULL AND {IS_STRANDED}
        FOR UPDATE SKIP LOCKED
    )
    INSERT INTO {{schema}}.outbox AS m
        (key, task, task_id, state, since, revision, resends, queue, envelope, body_type, body)
    SELECT key, task, task_id, CASE WHEN due_at IS NULL THEN {PARKED} ELSE {DUE} END,
        greatest(due_at, {NOW}), revision, 1, (
            SELECT queue FROM {{schema}}.runs
            WHERE starts_with(o.task, 'onceproof.') AND id = split_part(o.key, ':', 2)
        ), '{{"v":1}}', arguments_type, arguments
    FROM stranded o
    ON CONFLICT (key, task_id) DO UPDATE
        SET state = excluded.state, since = excluded.since, revision = excluded.revision
        WHERE m.state = {KEPT}
    RETURNING key, {WAKE_RELAYS}::text
""")

# Asking reconcile again changes no revision, and needs this message to go out.
_KEEP = Statement(f"""
    UPDATE {{schema}}.outbox SET state = {KEPT}, since = {NOW}, {_UNHINDERED}
    WHERE {_AS_SEEN} AND (
        SELECT due_at IS NULL FROM {{schema}}.operations WHERE key = %(key)s::text FOR SHARE
    )
""")

# Writing the operation's row orders this against its next ending, which then knows to wake it.
_KEEP_DUPLICATE = Statement(f"""
    WITH unchanged AS (
        UPDATE {{schema}}.operations SET has_waiters = true
        WHERE key = %(key)s::text AND revision = %(revision)s::int RETURNING 1
    )
    UPDATE {{schema}}.outbox SET since = {NOW}, {_UNHINDERED},
        state = CASE WHEN EXISTS (SELECT FROM unchanged) THEN {KEPT} ELSE {DUE} END
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text
    RETURNING CASE WHEN state = {DUE} THEN {WAKE_RELAYS}::text END
""")

_REPLACE = Statement("""
    UPDATE {schema}.outbox SET queue = %(queue)s::text, envelope = %(envelope)s::text,
        body_type = %(body_type)s::text, body = %(body)s::text
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text
""")

_IS_OWED = f"key = %(key)s::text AND task_id = %(task_id)s::text AND state IS DISTINCT FROM {KEPT}"
_IS_UNFOLLOWED = f"{_IS_OWED} AND coalesce(followed, 0) < %(revision)s::int"
_UNFOLLOWED = Statement(f"SELECT 1 FROM {{schema}}.outbox WHERE {_IS_UNFOLLOWED}")
_MARK_FOLLOWED = Statement(
    f"UPDATE {{schema}}.outbox SET followed = %(revision)s::int WHERE {_IS_UNFOLLOWED} RETURNING 1"
)

# One that finds another copy counting comes back later, in case that one dies.
_BEGIN_COUNTING = Statement(f"""
    WITH seen AS (
        SELECT id, CASE
            WHEN counted_at IS NULL THEN 'first'
            WHEN counted_at = 'infinity' THEN 'done'
            WHEN counted_at < {after("-%(patience)s::float8")} THEN 'again'
            ELSE 'anothers'
        END AS turn FROM {{schema}}.outbox WHERE {_IS_OWED} FOR UPDATE
    )
    UPDATE {{schema}}.outbox m SET
        counted_at = CASE WHEN turn IN ('first', 'again') THEN {NOW} ELSE counted_at END,
        state = CASE WHEN turn = 'anothers' THEN {DUE} ELSE state END,
        since = CASE
            WHEN turn = 'anothers' THEN counted_at + make_interval(secs => %(patience)s::float8)
            ELSE since
        END
    FROM seen WHERE m.id = seen.id
    RETURNING turn, CASE WHEN turn = 'anothers' THEN {WAKE_RELAYS}::text END
""")
_END_COUNTING = Statement(f"UPDATE {{schema}}.outbox SET counted_at = 'infinity' WHERE {_IS_OWED}")
_DROP_REPLACED = Statement(f"DELETE FROM {{schema}}.outbox WHERE {_IS_OWED}")

_REROUTE = Statement(f"""
    UPDATE {{schema}}.outbox SET queue = %(queue)s::text, state = {DUE}, since = {NOW},
        envelope = (envelope::jsonb - 'route')::text, {_UNHINDERED}
    WHERE key = %(key)s::text AND queue <> %(queue)s::text AND state IS DISTINCT FROM {KEPT}
    RETURNING {WAKE_RELAYS}::text
""")

# A restore may have undone the attempt since its answer. Its route and followers are in this row.
_CLEAR = Statement(f"""
    DELETE FROM {{schema}}.outbox m WHERE id = ANY(ARRAY(
        SELECT (
            SELECT id FROM {{schema}}.outbox
            WHERE key = answered ->> 0 AND task_id = answered ->> 1
        )
        FROM jsonb_array_elements({opaque("answered", "text")}::jsonb) answered
    )) AND (
        SELECT o.state IN ('pending', 'running') AND o.task_id = m.task_id COLLATE "C"
        FROM {{schema}}.operations o WHERE o.key = m.key
    ) IS NOT TRUE AND {NEED_NOT_BE_DURABLE}
""")

_WAKE_DUPLICATES = Statement(f"""
    UPDATE {{schema}}.outbox m SET state = {DUE}, since = {NOW}
    WHERE key = ANY(%(keys)s::text[]) AND (
        state IS NOT DISTINCT FROM {PARKED} OR state IS NOT DISTINCT FROM {KEPT}
            AND task_id <> (SELECT task_id FROM {{schema}}.operations WHERE key = m.key) COLLATE "C"
    )
    RETURNING {WAKE_RELAYS}::text
""")

_LIMIT = "greatest(lane_limit, %(at_least)s::int)"
# Wakes those for which there is room, going by their own limits. Woken with none, a message would
# be parked and woken without end. Whoever has locked a row is about to move it.
_WAKE_FOR_SEATS = Statement(f"""
    UPDATE {{schema}}.outbox SET state = {DUE}, since = {NOW} WHERE id = ANY(ARRAY(
        SELECT (
            SELECT id FROM {{schema}}.outbox
            WHERE key = next.key AND task_id = next.task_id AND state IS NOT DISTINCT FROM {PARKED}
            FOR UPDATE SKIP LOCKED
        )
        FROM unnest({opaque("concurrency_keys", "text[]")}) AS shared(name), LATERAL (
            SELECT count(*) FROM {{schema}}.operations WHERE lane = shared.name AND slot IS NOT NULL
        ) taken(seats), LATERAL (
            SELECT {_LIMIT} FROM {first_in_line("shared.name", "1")} first
        ) head(most), LATERAL (
            SELECT *, row_number() OVER (ORDER BY id) AS place FROM (
                SELECT id, key, task_id, {_LIMIT} AS most
                FROM {first_in_line("shared.name", "greatest(head.most - seats, 0)")} waiting
            ) first
        ) next
        WHERE seats + place <= next.most
    ))
    RETURNING {WAKE_RELAYS}::text
""")

# With `ordered` it may hold its seat already, and then nothing would wake it.
_WAIT_FOR_SEAT = Statement(f"""
    WITH waiting AS (
        UPDATE {{schema}}.operations SET lane_limit = %(concurrency_limit)s::int, {IN_LINE}
        WHERE key = %(key)s::text AND revision = %(revision)s::int AND slot IS NULL
        RETURNING task_id
    )
    UPDATE {{schema}}.outbox SET state = {PARKED}, since = {NOW}, {_UNHINDERED}
    WHERE key = %(key)s::text AND task_id = (SELECT task_id FROM waiting)
    RETURNING 1
""")

_DROP_UNSENT = Statement(
    "DELETE FROM {schema}.outbox WHERE key IS NULL AND task_id = %(task_id)s::text"
)


def add(
    executor: Executor,
    message: Message,
    *,
    key: str | None = None,
    delay: float = 0.0,
    not_before: str | None = None,
) -> None:
    executor.run(_ADD, key=key, delay=delay, not_before=not_before, **message.fields())


def park_duplicate(executor: Executor, key: str, message: Message) -> bool:
    """False if the operation has nothing left to wait for."""
    return bool(executor.run(_PARK_DUPLICATE, key=key, **message.fields()))


def wait_for_seat(executor: Executor, seen: Record, concurrency_limit: int) -> bool:
    """False if the operation has changed since it was seen, or has a seat."""
    return bool(
        executor.run(
            _WAIT_FOR_SEAT,
            key=seen.key,
            revision=seen.revision,
            concurrency_limit=concurrency_limit,
        )
    )


def postpone(executor: Executor, seen: Record, delay: float, task_id: str | None = None) -> None:
    """Without an id, the first caller's message."""
    task_id = task_id or seen.task_id
    executor.run(_POSTPONE, key=seen.key, task_id=task_id, revision=seen.revision, delay=delay)


def turn_away(executor: Executor, key: str, task_id: str, reason: str, longest: float) -> None:
    """This worker cannot take the message. It goes out again, less and less often."""
    executor.run(_TURN_AWAY, key=key, task_id=task_id, error=reason, longest=longest)


def drop_needless(executor: Executor, key: str, task_id: str) -> bool:
    """Gives up a message that has failed several times, if no work depends on it."""
    return bool(executor.run(_DROP_NEEDLESS, key=key, task_id=task_id))


def restore(executor: Executor, keys: list[str]) -> list[str]:
    """The keys of those that were still stranded, and now have a message from their call."""
    return [key for key, _ in executor.run(_RESTORE, keys=keys)]


def keep(executor: Executor, seen: Record) -> None:
    executor.run(_KEEP, key=seen.key, task_id=seen.task_id, revision=seen.revision)


def keep_duplicate(executor: Executor, seen: Record, task_id: str) -> None:
    """What follows it goes on too, if a person's decision ends the operation anew."""
    executor.run(_KEEP_DUPLICATE, key=seen.key, task_id=task_id, revision=seen.revision)


def replace(executor: Executor, key: str, message: Message) -> None:
    executor.run(_REPLACE, key=key, **message.fields())


def is_unfollowed(executor: Executor, key: str, task_id: str, revision: int) -> bool:
    return bool(executor.run(_UNFOLLOWED, key=key, task_id=task_id, revision=revision))


def mark_followed(executor: Executor, key: str, task_id: str, revision: int) -> bool:
    """False if a copy has recorded what follows this answer, or a later one."""
    return bool(executor.run(_MARK_FOLLOWED, key=key, task_id=task_id, revision=revision))


class Turn(StrEnum):
    FIRST = "first"
    ANOTHERS = "anothers"
    AGAIN = "again"  # the copy whose turn it was has not finished in time
    DONE = "done"


def begin_counting(executor: Executor, key: str, task_id: str, patience: float) -> Turn:
    rows = executor.run(_BEGIN_COUNTING, key=key, task_id=task_id, patience=patience)
    return Turn(rows[0][0]) if rows else Turn.DONE


def end_counting(executor: Executor, key: str, task_id: str) -> None:
    executor.run(_END_COUNTING, key=key, task_id=task_id)


def drop_replaced(transaction: Executor, key: str, task_id: str) -> None:
    """Unlike `clear`, this leaves its transaction durable."""
    transaction.run(_DROP_REPLACED, key=key, task_id=task_id)


def reroute(executor: Executor, key: str, queue: str) -> None:
    executor.run(_REROUTE, key=key, queue=queue)


def clear(executor: Executor, answered: Sequence[tuple[str, str]]) -> None:
    """Deletes messages, each named by its key and task id."""
    executor.run(_CLEAR, answered=json.dumps(answered))


def wake_duplicates(executor: Executor, keys: list[str]) -> None:
    executor.run(_WAKE_DUPLICATES, keys=keys)


def wake_for_seats(executor: Executor, concurrency_keys: list[str], at_least: int = 1) -> None:
    """`at_least` is the limit in the code that runs now, which a deploy may have raised."""
    executor.run(_WAKE_FOR_SEATS, concurrency_keys=concurrency_keys, at_least=at_least)


def drop_plain(executor: Executor, task_id: str) -> None:
    executor.run(_DROP_UNSENT, task_id=task_id)


# The relay's statements. None of them waits for a lock.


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
_OUTGOING = """id, key, revision = 1 AND resends = 0 AND line IS NULL,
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

# A worker's statements about the messages that it holds.

_GIVEN = f"""given AS MATERIALIZED (
    SELECT m.*, (held ->> 2)::timestamptz AS taken_at
    FROM jsonb_array_elements({opaque("held", "text")}::jsonb) held, LATERAL (
        SELECT ctid AS place, since FROM {{schema}}.outbox
        WHERE key = held ->> 0 AND task_id = held ->> 1 AND (state IN ({SENT}, {TAKEN})) IS TRUE
        FOR UPDATE SKIP LOCKED
    ) m
)"""
_OF_GIVEN = f"ctid = ANY(ARRAY(SELECT place FROM given)) AND {NEED_NOT_BE_DURABLE}"
# If it has been sent again since, that copy may still be in the broker.
_HOLD = Statement(f"""
    WITH {_GIVEN}
    UPDATE {{schema}}.outbox SET holder = %(holder)s::text, state = CASE
        WHEN ctid = ANY(ARRAY(SELECT place FROM given WHERE taken_at = since)) THEN {TAKEN}
        ELSE state
    END
    WHERE {_OF_GIVEN} RETURNING key, task_id
""")
# This one waits for its locks: a row that it skipped would be held for as long as the worker lives.
_LET_GO = Statement(f"""
    WITH {_GIVEN.replace("SKIP LOCKED", "")}
    UPDATE {{schema}}.outbox
    SET holder = NULL, since = CASE WHEN state = {TAKEN} THEN {NOW} ELSE since END
    WHERE {_OF_GIVEN} AND holder = %(holder)s::text
""")
_LET_GO_OF_ALL = Statement(f"""
    UPDATE {{schema}}.outbox
    SET holder = NULL, since = CASE WHEN state = {TAKEN} THEN {NOW} ELSE since END
    WHERE state IN ({SENT}, {TAKEN}) AND holder = %(holder)s::text AND {NEED_NOT_BE_DURABLE}
""")
_HAND_BACK = Statement(f"""
    WITH {_GIVEN}
    UPDATE {{schema}}.outbox SET state = {DUE}, since = created_at, holder = NULL
    WHERE {_OF_GIVEN} AND (revision = 1 OR NOT %(of_a_pack)s::bool)
    RETURNING {WAKE_RELAYS}::text
""")

_UNPARK = Statement(
    _update(
        f"state = {DUE}, since = {NOW}",
        f"""WHERE key = %(key)s::text AND task_id = %(task_id)s::text
            AND state IS NOT DISTINCT FROM {PARKED}""",
    )
    + f"RETURNING {WAKE_RELAYS}::text"
)

_SEATS = opaque("concurrency_limit", "int")
# One that has waited or run before is due because its turn has come.
_PARK_BEHIND_OTHERS = Statement(f"""
    WITH fresh AS MATERIALIZED (
        SELECT key, task_id, lane, id FROM {{schema}}.operations
        WHERE key = ANY({opaque("keys", "text[]")}) AND revision = 1 AND lane_limit IS NULL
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

# Of each first in line, those that follow it for as long as they are like it and have never gone.
# Without a free seat, they would all be turned back, and then have to travel alone.
_TAKE_ALONG = Statement(f"""
    WITH heads AS MATERIALIZED (
        SELECT m.id AS head, m.task AS its_task, m.queue AS its_queue, name
        FROM {{schema}}.outbox m, LATERAL (
            SELECT lane FROM {{schema}}.operations WHERE key = m.key LIMIT 1
        ) o(name)
        WHERE id = ANY({_IDS}) AND (
            SELECT count(*) FROM {{schema}}.operations WHERE lane = name AND slot IS NOT NULL
        ) = 0
    ), in_line AS MATERIALIZED (
        SELECT head, name, m.*, first_value(m.id) OVER so_far = head AND bool_and((
            m.id = head OR waits AND (task, queue) IS NOT DISTINCT FROM (its_task, its_queue)
        ) IS TRUE) OVER so_far AS follows
        FROM heads, LATERAL {first_in_line("name", opaque("most", "int"))} waiting
        LEFT JOIN LATERAL (
            SELECT ctid AS place, id, task, queue,
                octet_length(body) + octet_length(envelope) AS size,
                (state = {PARKED} OR state = {DUE} AND since <= {NOW} AND gate IS NULL)
                    AND revision = 1 AND resends = 0 AND line IS NULL AS waits
            FROM {{schema}}.outbox WHERE key = waiting.key AND task_id = waiting.task_id
            FOR UPDATE SKIP LOCKED
        ) m ON true
        WINDOW so_far AS (PARTITION BY head ORDER BY waiting.id)
    ), chosen AS MATERIALIZED (
        SELECT * FROM (
            SELECT head, place, id, sum(size) OVER (ORDER BY id) AS bytes FROM in_line
            WHERE follows AND waits
        ) m WHERE bytes <= %(most_bytes)s::bigint
    ), taken AS (
        UPDATE {{schema}}.outbox
        SET state = {TAKEN}, since = %(taken_at)s::timestamptz, holder = NULL, marked_at = NULL
        WHERE ctid = ANY(ARRAY(SELECT place FROM chosen)) AND {NEED_NOT_BE_DURABLE}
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
    return Taken(list(map(_outgoing, rows)), {row[0]: row[9] for row in rows}, *rows[0][10:])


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
    lines = {**taken.lines, **{row[0]: taken.lines[row[9]] for row in rows}}
    keys = {id_: row[10] for row in rows for id_ in (row[0], row[9])}
    return taken._replace(messages=messages, lines=lines), keys


def take_for_marker(executor: Executor, id_: int) -> Outgoing | None:
    return next(map(_outgoing, executor.run(_TAKE_FOR_MARKER, ids=[id_])), None)


def _outgoing(row: Row) -> Outgoing:
    return Outgoing(
        row[0], row[1], row[2], Message(row[3], row[4], row[5], row[6], Payload(*row[7:9]))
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


def hold(executor: Executor, holder: str, held: Sequence[Held]) -> set[tuple[str, str]]:
    """The names of those that are now marked as its own."""
    return {(row[0], row[1]) for row in executor.run(_HOLD, holder=holder, held=_as_json(held))}


def let_go(executor: Executor, holder: str, held: Sequence[Held]) -> None:
    executor.run(_LET_GO, holder=holder, held=_as_json(sorted(held, key=lambda each: each.name)))


def let_go_of_all(executor: Executor, holder: str) -> None:
    executor.run(_LET_GO_OF_ALL, holder=holder)


def hand_back(executor: Executor, held: Sequence[Held], *, of_a_pack: bool = False) -> None:
    """A member whose operation has changed, as by a claim that went back, is on its way already."""
    executor.run(_HAND_BACK, held=_as_json(held), of_a_pack=of_a_pack)


def _as_json(held: Sequence[Held]) -> str:
    return json.dumps(held, default=datetime.isoformat)


def unpark(executor: Executor, key: str, task_id: str) -> None:
    executor.run(_UNPARK, key=key, task_id=task_id)
