"""The outbox table: one row for each Celery message that is still owed an answer.

| state  | the message                                                        | `since`      |
|--------|--------------------------------------------------------------------|--------------|
| due    | is to be published                                                 | when         |
| sent   | is in the broker                                                   | published    |
| taken  | is in some process's hands, and due again unless that finishes it  | noticed      |
| parked | waits for its operation, a review or a seat                        | parked       |
| kept   | was answered `failed` or unknown, and goes out again on a decision | answered     |

`revision` is the operation's when the row was last redirected. It fences late bookkeeping.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, DateTime, Index, Integer, Table, Text, text

from .operations import CONCLUDED, Record
from .payload import Payload
from .postgres.metadata import metadata
from .postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_RELAYS,
    Executor,
    Statement,
    after,
    opaque,
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("key", Text(collation="C")),  # null for a plain task or a canvas
    Column("task", Text, nullable=False),
    Column("task_id", Text(collation="C"), nullable=False),
    Column("state", Text(collation="C"), nullable=False),
    Column("since", DateTime(timezone=True), nullable=False),
    Column("revision", Integer, nullable=False),
    Column("resends", Integer, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("queue", Text),
    Column("epoch", Text),
    Column("error", Text),
    Column("envelope", Text, nullable=False),
    Column("body_type", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Index("outbox_one_per_caller", "key", "task_id", unique=True),
    # With a plain id, a plan made while the table is empty may read this whole index to find one.
    Index("outbox_by_state", "state", "since", text("(id + 0)")),
)


class Message(NamedTuple):
    """Only the Celery layer reads `envelope` and `body`."""

    task: str
    task_id: str
    queue: str | None
    envelope: str
    body: Payload

    def fields(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "task_id": self.task_id,
            "queue": self.queue,
            "envelope": self.envelope,
            "body_type": self.body.content_type,
            "body": self.body.text,
        }


class Outgoing(NamedTuple):
    id: int
    key: str | None
    first_time: bool
    message: Message


# Callers' messages

_MESSAGE = """
    %(task)s::text, %(task_id)s::text, %(queue)s::text, %(envelope)s::text, %(body_type)s::text,
    %(body)s::text
"""
_INTO = "{schema}.outbox (key, state, since, task, task_id, queue, envelope, body_type, body)"

_ADD = Statement(f"""
    INSERT INTO {_INTO} VALUES (
        %(key)s::text, 'due',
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
    INSERT INTO {_INTO} SELECT key, 'parked', {NOW}, {_MESSAGE} FROM awaited
    ON CONFLICT (key, task_id) DO UPDATE SET state = 'parked', since = excluded.since, resends = 0
    RETURNING 1
""")

_AS_SEEN = "key = %(key)s::text AND task_id = %(task_id)s::text AND revision <= %(revision)s::int"

_POSTPONE = Statement(f"""
    UPDATE {{schema}}.outbox SET state = 'due', since = {after("%(delay)s::float8")}
    WHERE {_AS_SEEN} RETURNING {WAKE_RELAYS}::text
""")

_POSTPONE_ANSWER = Statement(f"""
    UPDATE {{schema}}.outbox SET state = 'due', since = {after("%(delay)s::float8")}
    WHERE {_AS_SEEN} AND state IS DISTINCT FROM 'kept' RETURNING {WAKE_RELAYS}::text
""")

# Asking reconcile again changes no revision, and needs this message to go out.
_KEEP = Statement(f"""
    UPDATE {{schema}}.outbox SET state = 'kept', since = {NOW}
    WHERE {_AS_SEEN} AND (
        SELECT due_at IS NULL FROM {{schema}}.operations WHERE key = %(key)s::text FOR SHARE
    )
""")

_REPLACE = Statement("""
    UPDATE {schema}.outbox SET queue = %(queue)s::text, envelope = %(envelope)s::text,
        body_type = %(body_type)s::text, body = %(body)s::text
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text
""")

_CLEAR = Statement(f"""
    DELETE FROM {{schema}}.outbox WHERE id = ANY(ARRAY(
        SELECT (
            SELECT id FROM {{schema}}.outbox
            WHERE key = answered ->> 0 AND task_id = answered ->> 1
        )
        FROM jsonb_array_elements({opaque("answered", "text")}::jsonb) answered
    )) AND {NEED_NOT_BE_DURABLE}
""")

_WAKE_DUPLICATES = Statement(f"""
    UPDATE {{schema}}.outbox SET state = 'due', since = {NOW}
    WHERE key = ANY(%(keys)s::text[]) AND state IS NOT DISTINCT FROM 'parked'
    RETURNING {WAKE_RELAYS}::text
""")

WAITING_FOR_SEAT = f"""
    FROM {{schema}}.operations
    WHERE lane = concurrency_keys.name AND due_at <= {NOW} AND state IS NOT DISTINCT FROM 'pending'
    ORDER BY lane, id
"""
_LIMIT = "greatest(lane_limit, %(at_least)s::int)"
# Wakes those for which there is room, going by their own limits. Woken with none, a message would
# be parked and woken without end. Whoever has locked a row is about to move it.
_WAKE_FOR_SEATS = Statement(f"""
    UPDATE {{schema}}.outbox SET state = 'due', since = {NOW} WHERE id = ANY(ARRAY(
        SELECT (
            SELECT id FROM {{schema}}.outbox
            WHERE key = next.key AND task_id = next.task_id AND state IS NOT DISTINCT FROM 'parked'
            FOR UPDATE SKIP LOCKED
        )
        FROM unnest({opaque("concurrency_keys", "text[]")}) AS concurrency_keys(name), LATERAL (
            SELECT count(*) FROM {{schema}}.operations WHERE lane = concurrency_keys.name AND slot IS NOT NULL
        ) taken(seats), LATERAL (
            SELECT {_LIMIT} {WAITING_FOR_SEAT} LIMIT 1
        ) head(most), LATERAL (
            SELECT *, row_number() OVER (ORDER BY id) AS place FROM (
                SELECT id, key, task_id, {_LIMIT} AS most
                {WAITING_FOR_SEAT} LIMIT greatest(head.most - seats, 0)
            ) first
        ) next
        WHERE seats + place <= next.most
    ))
    RETURNING {WAKE_RELAYS}::text
""")

_WAIT_FOR_SEAT = Statement(f"""
    WITH waiting AS (
        UPDATE {{schema}}.operations SET lane_limit = %(concurrency_limit)s::int
        WHERE key = %(key)s::text AND revision = %(revision)s::int RETURNING task_id
    )
    UPDATE {{schema}}.outbox SET state = 'parked', since = {NOW}
    WHERE key = %(key)s::text AND task_id = (SELECT task_id FROM waiting)
    RETURNING 1
""")

_IS_OWED = Statement("""
    SELECT 1 FROM {schema}.outbox
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text AND state IS DISTINCT FROM 'kept'
""")
_WITH_TASK_IDS = Statement(
    "SELECT key, task_id FROM {schema}.outbox WHERE task_id = ANY(%(task_ids)s::text[])"
)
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
    """False if the operation has changed since it was seen."""
    return bool(
        executor.run(
            _WAIT_FOR_SEAT,
            key=seen.key,
            revision=seen.revision,
            concurrency_limit=concurrency_limit,
        )
    )


def postpone(executor: Executor, seen: Record, delay: float) -> None:
    executor.run(_POSTPONE, key=seen.key, task_id=seen.task_id, revision=seen.revision, delay=delay)


def postpone_answer(executor: Executor, seen: Record, delay: float) -> bool:
    """False if the first caller has had its answer."""
    as_seen = {"key": seen.key, "task_id": seen.task_id, "revision": seen.revision}
    return bool(executor.run(_POSTPONE_ANSWER, delay=delay, **as_seen))


def keep(executor: Executor, seen: Record) -> None:
    executor.run(_KEEP, key=seen.key, task_id=seen.task_id, revision=seen.revision)


def replace(executor: Executor, key: str, message: Message) -> None:
    executor.run(_REPLACE, key=key, **message.fields())


def clear(executor: Executor, answered: Sequence[tuple[str, str]]) -> None:
    """Deletes messages, each named by its key and task id."""
    executor.run(_CLEAR, answered=json.dumps(answered))


def wake_duplicates(executor: Executor, keys: list[str]) -> None:
    executor.run(_WAKE_DUPLICATES, keys=keys)


def wake_for_seats(executor: Executor, concurrency_keys: list[str], at_least: int = 1) -> None:
    """`at_least` is the limit in the code that runs now, which a deploy may have raised."""
    executor.run(_WAKE_FOR_SEATS, concurrency_keys=concurrency_keys, at_least=at_least)


def is_owed(executor: Executor, key: str, task_id: str) -> bool:
    return bool(executor.run(_IS_OWED, key=key, task_id=task_id))


def with_task_ids(executor: Executor, task_ids: list[str]) -> list[tuple[str | None, str]]:
    return [(key, task_id) for key, task_id in executor.run(_WITH_TASK_IDS, task_ids=task_ids)]


def drop_plain(executor: Executor, task_id: str) -> None:
    executor.run(_DROP_UNSENT, task_id=task_id)
