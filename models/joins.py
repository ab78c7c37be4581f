"""Joins: sets of operations that are counted by state, for something that waits on them all.

A trigger appends a row to `join_changes` for each move of a member, so movers never wait for each
other. Workers fold those into `join_counts`. The truth is the sum of both, in one snapshot.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Column, DateTime, Index, Table, Text, Uuid, text
from sqlalchemy.dialects.postgresql import JSONB

from .payload import Payload
from .postgres.metadata import metadata
from .postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_JOINS,
    Executor,
    Row,
    Statement,
    after,
    opaque,
)
from .states import ENDED_STATES, FINAL_STATES, State

_Name = Text(collation="C")
_Time = DateTime(timezone=True)

GROUP = "group"
# Follows an expression for counts.
UNFINISHED = "?| ARRAY['pending', 'awaiting_review', 'running', 'outcome_unknown']"

joins = Table(
    "joins",
    metadata,
    Column("id", _Name, primary_key=True),
    Column("kind", _Name, nullable=False),
    Column("payload", Text),  # for its handler; erased when it fires
    Column("digest", Text),
    Column("size", BigInteger),
    Column("follower", _Name),
    Column("created_at", _Time, nullable=False),
    Column("closed_at", _Time),
    Column("failed_at", _Time),
    Column("fired_at", _Time),
    Column("erased_at", _Time),
    Index("joins_in_order", "kind", "created_at", "id"),
    Index("joins_waiting", "id", postgresql_where=text("payload IS NOT NULL")),
)
join_members = Table(
    "join_members",
    metadata,
    Column("join_id", _Name, primary_key=True),
    Column("place", BigInteger, primary_key=True),
    Column("key", _Name, nullable=False),
    Index("join_members_by_key", "key"),
)
join_changes = Table(
    "join_changes",
    metadata,
    Column("join_id", _Name, primary_key=True),
    Column("id", Uuid, primary_key=True),
    Column("counts", JSONB, nullable=False),  # what to add, by state
)
join_counts = Table(
    "join_counts",
    metadata,
    Column("join_id", _Name, primary_key=True),
    Column("counts", JSONB, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("changed_at", _Time, nullable=False),
    Column("due_at", _Time),  # set until a worker has held these counts against the join's rule
    Index("join_counts_due", "due_at", postgresql_where=text("due_at IS NOT NULL")),
    Index("join_counts_unfinished", "join_id", postgresql_where=text(f"counts {UNFINISHED}")),
)


class Join(NamedTuple):
    id: str
    kind: str
    digest: str | None  # of what it was closed with; it outlasts the payload
    size: int | None  # None: as many as it had when it was closed
    follower: str | None  # the operation that its firing recorded
    created_at: datetime
    closed_at: datetime | None
    failed_at: datetime | None  # when its handler was told that a member did not succeed
    fired_at: datetime | None
    erased_at: datetime | None  # after this it never fires
    revision: int  # of its folded counts
    counts: dict[State, int]  # only states that some member has

    @classmethod
    def of(cls, row: Row) -> "Join":
        counts = json.loads(row[11])
        return cls._make((*row[:11], {state: counts[state] for state in State if state in counts}))

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def ended(self) -> int:
        return sum(count for state, count in self.counts.items() if state in ENDED_STATES)


class Member(NamedTuple):
    place: int
    key: str
    task_id: str
    state: State
    result_type: str | None
    result: str | None
    error: str | None


def id_of_group(key: str) -> str:
    return f"{GROUP}:{key}"


def is_group(id_: str) -> bool:
    return id_.startswith(id_of_group(""))


def _sum_of(rows: str) -> str:
    """Adds up the column `counts` of those rows."""
    return f"""(
        SELECT coalesce(jsonb_object_agg(key, n), jsonb_build_object()) FROM (
            SELECT key, sum(value::bigint) AS n FROM ({rows}) parts, jsonb_each(parts.counts)
            GROUP BY key
        ) sums WHERE n <> 0
    )"""


def _listed(states: frozenset[State]) -> str:
    return ", ".join(f"'{state}'" for state in sorted(states))


COUNTS = _sum_of("""
    SELECT counts FROM {schema}.join_counts WHERE join_id = j.id
    UNION ALL SELECT counts FROM {schema}.join_changes WHERE join_id = j.id
""")
JOIN = f"""
    j.id, j.kind, j.digest, j.size, j.follower, j.created_at, j.closed_at, j.failed_at, j.fired_at,
    j.erased_at, coalesce((SELECT revision FROM {{schema}}.join_counts WHERE join_id = j.id), 0),
    {COUNTS}::text
"""

# Opening, closing and reading

_OPEN = Statement("""
    INSERT INTO {schema}.joins (id, kind, payload)
    VALUES (%(id)s::text, %(kind)s::text, %(payload)s::text) ON CONFLICT DO NOTHING RETURNING 1
""")
_IS_CLOSED = "SELECT closed_at IS NOT NULL FROM {schema}.joins WHERE id = %(id)s::text"
_HOLD = Statement(f"{_IS_CLOSED} FOR SHARE")
_HOLD_ALONE = Statement(f"{_IS_CLOSED} FOR UPDATE")
_CLOSE = Statement(f"""
    WITH closed AS (
        UPDATE {{schema}}.joins SET closed_at = {NOW}, size = %(size)s::bigint,
            payload = coalesce(%(payload)s::text, payload), digest = %(digest)s::text
        WHERE id = %(id)s::text AND closed_at IS NULL RETURNING id
    )
    INSERT INTO {{schema}}.join_changes (join_id, counts)
    SELECT id, jsonb_build_object() FROM closed RETURNING {WAKE_JOINS}::text
""")
_READ = Statement(f"SELECT {JOIN} FROM {{schema}}.joins j WHERE id = %(id)s::text")
_PAYLOAD = Statement("SELECT payload FROM {schema}.joins WHERE id = %(id)s::text")


def open_join(executor: Executor, id_: str, kind: str, payload: str | None = None) -> bool:
    """False, and nothing changes, if it exists."""
    return bool(executor.run(_OPEN, id=id_, kind=kind, payload=payload))


def hold(transaction: Executor, id_: str, *, alone: bool = False) -> bool | None:
    """Keeps others from closing it. Returns whether it is closed, or None if it does not exist."""
    rows = transaction.run(_HOLD_ALONE if alone else _HOLD, id=id_)
    return bool(rows[0][0]) if rows else None


def close(
    executor: Executor,
    id_: str,
    size: int | None,
    *,
    payload: str | None = None,
    digest: str | None = None,
) -> bool:
    """With a size, members may still come later. False, and nothing changes, if it was closed."""
    return bool(executor.run(_CLOSE, id=id_, size=size, payload=payload, digest=digest))


def read(executor: Executor, id_: str) -> Join | None:
    rows = executor.run(_READ, id=id_)
    return Join.of(rows[0]) if rows else None


def payload_of(executor: Executor, id_: str) -> str | None:
    rows = executor.run(_PAYLOAD, id=id_)
    return rows[0][0] if rows else None


# Members

# The row is written even if it is marked already. A mover then waits for our commit and its
# trigger sees the new member, or, if its snapshot is older, fails to serialise and starts again.
_MARK = Statement(f"""
    UPDATE {{schema}}.operations SET is_joined = true WHERE key = ANY(ARRAY(
        SELECT key FROM {{schema}}.operations
        WHERE key = ANY({opaque("keys", "text[]")})
            AND (state IN ({_listed(FINAL_STATES)})) IS FALSE
        ORDER BY key FOR NO KEY UPDATE
    ))
""")
_ADD = Statement(f"""
    WITH given AS MATERIALIZED (
        SELECT g.key, coalesce(g.place, o.id) AS place, o.state
        FROM unnest(%(keys)s::text[], %(places)s::bigint[]) g (key, place) LEFT JOIN LATERAL (
            SELECT id, state FROM {{schema}}.operations WHERE key = g.key OFFSET 0
        ) o ON true
    ), added AS (
        INSERT INTO {{schema}}.join_members (join_id, place, key)
        SELECT %(id)s::text, place, key FROM given WHERE state IS NOT NULL ORDER BY place
        ON CONFLICT DO NOTHING RETURNING key
    ), by_state AS (
        SELECT (SELECT state FROM {{schema}}.operations o WHERE o.key = added.key), count(*) AS n
        FROM added GROUP BY 1
    ), counted AS (
        INSERT INTO {{schema}}.join_changes (join_id, counts)
        SELECT %(id)s::text, jsonb_object_agg(state, n) FROM by_state HAVING count(*) > 0
    )
    SELECT (SELECT count(*) FROM added), (SELECT min(key) FROM given WHERE state IS NULL),
        (SELECT {WAKE_JOINS}::text FROM by_state WHERE state IN ({_listed(ENDED_STATES)}) LIMIT 1)
""")
_AT_PLACE = "join_id = %(id)s::text AND place = %(place)s::bigint"
_KEY_AT = Statement(f"SELECT key FROM {{schema}}.join_members WHERE {_AT_PLACE}")
_REMOVE = Statement(f"""
    WITH removed AS (
        DELETE FROM {{schema}}.join_members WHERE {_AT_PLACE} AND key = %(key)s::text RETURNING key
    )
    INSERT INTO {{schema}}.join_changes (join_id, counts)
    SELECT %(id)s::text, jsonb_build_object(
        (SELECT state FROM {{schema}}.operations o WHERE o.key = removed.key), -1
    ) FROM removed RETURNING 1
""")
_PLACES_OF = Statement(
    "SELECT join_id, place FROM {schema}.join_members WHERE key = %(key)s::text ORDER BY 1, 2"
)
_WITH_RECEIPT_LIKE = Statement(f"""
    SELECT m.place, given.key FROM unnest({opaque("keys", "text[]")}) given(key), LATERAL (
        SELECT FROM {{schema}}.operations WHERE key = given.key
            AND CASE WHEN result_type = %(type)s::text THEN starts_with(result, %(text)s::text) END
        OFFSET 0
    ) o, LATERAL (
        SELECT join_id, place FROM {{schema}}.join_members WHERE key = given.key OFFSET 0
    ) m WHERE m.join_id = %(id)s::text ORDER BY m.place
""")
_MEMBERS = Statement("""
    SELECT place, key, task_id, state, result_type, result, error FROM (
        SELECT *, sum(bytes) OVER (ORDER BY place) - bytes AS bytes_before FROM (
            SELECT place, key FROM {schema}.join_members
            WHERE join_id = %(id)s::text AND place > %(after)s::bigint
            ORDER BY place LIMIT %(limit)s::int
        ) m, LATERAL (
            SELECT task_id, state, result_type, result, error,
                coalesce(octet_length(result), 0) AS bytes
            FROM {schema}.operations WHERE key = m.key OFFSET 0
        ) o
    ) page WHERE bytes_before < %(most_bytes)s::bigint ORDER BY place
""")


def mark(transaction: Executor, keys: Sequence[str]) -> None:
    """Locks those that can still move. It must come before `add` or `remove`."""
    transaction.run(_MARK, keys=list(keys))


def add(
    transaction: Executor, id_: str, members: Sequence[tuple[str, int | None]]
) -> tuple[int, str | None]:
    """How many places were free, and a key that names no operation, if there is one."""
    keys, places = [key for key, _ in members], [place for _, place in members]
    [(added, missing, _)] = transaction.run(_ADD, id=id_, keys=keys, places=places)
    return added, missing


def remove(transaction: Executor, id_: str, place: int, key: str) -> bool:
    return bool(transaction.run(_REMOVE, id=id_, place=place, key=key))


def key_at(executor: Executor, id_: str, place: int) -> str | None:
    rows = executor.run(_KEY_AT, id=id_, place=place)
    return str(rows[0][0]) if rows else None


def places_of(executor: Executor, key: str) -> list[tuple[str, int]]:
    """Each join that the operation is in, with its place there."""
    return [(id_, place) for id_, place in executor.run(_PLACES_OF, key=key)]


def with_receipt_like(
    executor: Executor, id_: str, keys: Sequence[str], prefix: Payload
) -> list[tuple[int, str]]:
    """The place and key of each of these members whose receipt begins so."""
    content_type, start = prefix
    rows = executor.run(_WITH_RECEIPT_LIKE, id=id_, keys=list(keys), type=content_type, text=start)
    return [(place, key) for place, key in rows]


def members(executor: Executor, id_: str, after: int, limit: int, most_bytes: int) -> list[Member]:
    """In order of place. The page ends with the receipt that takes it past `most_bytes`."""
    rows = executor.run(_MEMBERS, id=id_, after=after, limit=limit, most_bytes=most_bytes)
    return [Member._make((*row[:3], State(row[3]), *row[4:])) for row in rows]


# Folding and firing

_FOLD = Statement(f"""
    WITH taken AS (
        DELETE FROM {{schema}}.join_changes WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {{schema}}.join_changes ORDER BY join_id, id
            LIMIT %(limit)s::int FOR UPDATE SKIP LOCKED
        )) RETURNING join_id, counts
    ), folded AS (
        INSERT INTO {{schema}}.join_counts AS c (join_id, counts, due_at)
        SELECT join_id, {_sum_of("SELECT unnest(changes) AS counts")}, {NOW}
        FROM (SELECT join_id, array_agg(counts) AS changes FROM taken GROUP BY join_id) each_join
        ORDER BY join_id
        ON CONFLICT (join_id) DO UPDATE SET
            counts = {_sum_of("SELECT c.counts UNION ALL SELECT excluded.counts")},
            revision = c.revision + 1, changed_at = {NOW}, due_at = coalesce(c.due_at, {NOW})
    )
    SELECT count(*), EXISTS (SELECT FROM {{schema}}.join_counts WHERE due_at <= {NOW}),
        CASE WHEN count(*) > 0 AND %(watch)s::float8 > 0 THEN setval(
            '{{schema}}.joins_watched_until',
            ((extract(epoch FROM clock_timestamp()) + %(watch)s::float8) * 1000)::bigint
        ) END, {NEED_NOT_BE_DURABLE}
    FROM taken
""")
_DUE = Statement(f"""
    SELECT {JOIN} FROM {{schema}}.join_counts c, LATERAL (
        SELECT * FROM {{schema}}.joins WHERE id = c.join_id OFFSET 0
    ) j
    WHERE c.due_at <= {NOW} AND j.kind = ANY(%(kinds)s::text[])
    ORDER BY c.due_at LIMIT %(limit)s::int
""")
_LOOK_AGAIN = Statement(f"""
    UPDATE {{schema}}.join_counts SET due_at = {after("%(delay)s::float8")}
    WHERE join_id = ANY(ARRAY(
        SELECT join_id FROM {{schema}}.join_counts
        WHERE join_id = ANY(ARRAY(SELECT jsonb_object_keys(%(revisions)s::text::jsonb)))
            AND revision = ((SELECT %(revisions)s::text::jsonb) ->> join_id)::bigint
        FOR UPDATE SKIP LOCKED
    )) RETURNING {NEED_NOT_BE_DURABLE}
""")
# A process that freezes while it fires must lose the lock.
_TRY_LOCK = Statement("""
    SELECT set_config('idle_in_transaction_session_timeout', '30s', true)
    FROM {schema}.joins WHERE id = %(id)s::text FOR UPDATE SKIP LOCKED
""")
_MARK_FIRED = Statement(f"""
    UPDATE {{schema}}.joins SET fired_at = {NOW}, follower = %(follower)s::text, payload = NULL
    WHERE id = %(id)s::text
""")
_MARK_FAILED = Statement(f"UPDATE {{schema}}.joins SET failed_at = {NOW} WHERE id = %(id)s::text")


def fold(executor: Executor, limit: int, watch: float = 0.0) -> tuple[int, bool]:
    """How many changes it took, and whether some join was due already.

    If it took any, the caller promises to look again for `watch` seconds without being told.
    """
    [(taken, is_any_due, *_)] = executor.run(_FOLD, limit=limit, watch=watch)
    return taken, is_any_due


def due(executor: Executor, kinds: Sequence[str], limit: int) -> list[Join]:
    return [Join.of(row) for row in executor.run(_DUE, kinds=list(kinds), limit=limit)]


def look_again(executor: Executor, revisions: Mapping[str, int], delay: float | None) -> None:
    """After `delay`, or else at their next change. One that has changed since stays due."""
    executor.run(_LOOK_AGAIN, revisions=json.dumps(revisions), delay=delay)


def try_lock(transaction: Executor, id_: str) -> bool:
    return bool(transaction.run(_TRY_LOCK, id=id_))


def mark_fired(transaction: Executor, id_: str, follower: str | None) -> None:
    transaction.run(_MARK_FIRED, id=id_, follower=follower)


def mark_failed(transaction: Executor, id_: str) -> None:
    transaction.run(_MARK_FAILED, id=id_)
