"""Adding a message to the outbox, and moving or deleting it as its operation goes on."""

import json
from collections.abc import Sequence
from enum import StrEnum

from .operations import CONCLUDED, Record
from .outbox import (
    DUE,
    IS_STRANDED,
    KEPT,
    PACK_AGAIN,
    PARKED,
    TAKEN,
    WITHDRAWN,
    Message,
    Obstacle,
)
from .postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_RELAYS,
    Executor,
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
    UPDATE {{schema}}.outbox SET state = {PARKED}, since = {NOW}, {_UNHINDERED}, {PACK_AGAIN}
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
