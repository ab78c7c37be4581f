"""Finds operations by the parts of their keys, their provider keys and their Celery ids.

An index on `operations` would be paid again at each claim and receipt. So the sweeper writes one
row for every 256 ids, with a four-byte hash of each thing by which its operations can be found. A
search reads those rows, and then only the operations of the blocks that may have a match. What the
sweeper has yet to reach is read directly, so no result depends on it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Integer,
    LargeBinary,
    Table,
    column,
    exists,
    func,
    literal_column,
    select,
)

from ..callers import duplicates
from ..events import PROVISIONAL
from ..operations import IS_FOUND_BY_TASK_ID, operations
from ..postgres.metadata import metadata
from ..postgres.statement import Executor, Statement, opaque

BLOCK = 256
PROVIDER_KEY = re.compile("op1_([0-9a-f]{40})")
# Every ASCII character but letters and digits. Python and Postgres read it alike.
_SEPARATOR = r"[\x01-\x2f\x3a-\x40\x5b-\x60\x7b-\x7f]"
_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}
# Each time that a person runs it again, an operation may get a new provider key.
_FIRST_GENERATION = "generation - CASE WHEN overruled THEN least(attempt, 20) ELSE 0 END"

key_blocks = Table(
    "key_blocks",
    metadata,
    Column("block", BigInteger, primary_key=True),
    Column("members", Integer, nullable=False),  # these two tell whether it is out of date
    Column("generations", BigInteger, nullable=False),
    Column("hashes", LargeBinary, nullable=False),
)


def _digest(generation: str) -> str:
    """As `idempotency_key` makes it."""
    return f"sha256(convert_to({generation} || ':' || key, 'UTF8'))"


def _hash(text: str) -> str:
    return f'int4send(hashtext({text} COLLATE "C"))'


_MEMBERS = f"""FROM {{schema}}.operations
    WHERE id BETWEEN given.block * {BLOCK} AND given.block * {BLOCK} + {BLOCK - 1}"""
_REFRESH = Statement(f"""
    WITH stale AS MATERIALIZED (
        SELECT block, members, generations
        FROM unnest({opaque("blocks", "bigint[]")}) given(block), LATERAL (
            SELECT count(*)::int AS members,
                coalesce(sum(generation + id), 0)::bigint AS generations
            {_MEMBERS}
        ) now WHERE (members, generations) IS DISTINCT FROM coalesce(
            (SELECT (members, generations) FROM {{schema}}.key_blocks WHERE block = given.block),
            (0, 0::bigint)
        )
    )
    INSERT INTO {{schema}}.key_blocks SELECT block, members, generations, (
        WITH member AS MATERIALIZED (
            SELECT key, task_id, generation, {_FIRST_GENERATION} AS first {_MEMBERS}
        )
        SELECT coalesce(string_agg(hash, ''), '') FROM (
            SELECT int4send(number) FROM (
                SELECT DISTINCT hashtext(part COLLATE "C") AS number FROM regexp_split_to_table(
                    (SELECT lower(string_agg(key, ' ')) FROM member), '{_SEPARATOR}'
                ) part
            ) parts
            UNION ALL SELECT {_hash("task_id")} FROM member
            UNION ALL SELECT substr({_digest("generation")}, 1, 4) FROM member
            UNION ALL SELECT substr({_digest("earlier")}, 1, 4)
            FROM member, generate_series(first, generation - 1) earlier WHERE first < generation
        ) found(hash)
    ) FROM stale given
    ON CONFLICT (block) DO UPDATE SET members = excluded.members,
        generations = excluded.generations, hashes = excluded.hashes
""")
_INDEXED = Statement(f"""
    WITH wanted AS MATERIALIZED (
        SELECT {_hash("%(text)s::text")} AS whole, decode(%(digest)s::text, 'hex') AS digest,
            ARRAY(SELECT {_hash("part")} FROM unnest(%(parts)s::text[]) part) AS parts
    )
    SELECT block FROM {{schema}}.key_blocks, wanted
    WHERE position(parts[1] IN hashes) > 0
            AND NOT EXISTS (SELECT FROM unnest(parts) part WHERE position(part IN hashes) = 0)
        OR whole <> ALL(parts) AND position(whole IN hashes) > 0
        OR position(digest IN hashes) > 0
""")
_CURSOR = "coalesce((SELECT position FROM {schema}.summary_cursor WHERE only_row), 0)"
# One statement, so that the cursor and the events behind it are seen at the same moment.
# An event that has been pruned before the sweeper read it may have been any operation's.
_UNINDEXED = Statement(f"""
    WITH unread AS MATERIALIZED (
        SELECT position, key FROM {{schema}}.events WHERE position > {_CURSOR}
        ORDER BY position LIMIT %(most)s::int
    )
    SELECT CASE WHEN count(*) < %(most)s::int AND count(*) FILTER (WHERE position < {PROVISIONAL})
            = coalesce((SELECT position FROM {{schema}}.last_cursor WHERE only_row), 0) - {_CURSOR}
        THEN coalesce((SELECT unindexed_blocks FROM {{schema}}.summary_cursor WHERE only_row), 0)
        ELSE coalesce((SELECT max(id) / {BLOCK} + 1 FROM {{schema}}.operations), 0) END,
        CASE WHEN count(*) < %(most)s::int THEN ARRAY(
            SELECT DISTINCT (SELECT id / {BLOCK} FROM {{schema}}.operations WHERE key = its.key)
            FROM (SELECT DISTINCT key FROM unread WHERE strpos(lower(key), %(held)s::text) > 0) its
        ) END
    FROM unread
""")
# A duplicate's id is in no block. The others are for an operation whose events are unread.
_OF_CALLER = Statement(f"""
    SELECT (SELECT id / {BLOCK} FROM {{schema}}.operations WHERE key = callers.key) FROM (
        SELECT key FROM {{schema}}.duplicates WHERE task_id = %(text)s::text
        UNION ALL SELECT key FROM {{schema}}.outbox WHERE task_id = %(text)s::text
        UNION ALL SELECT key FROM {{schema}}.operations
        WHERE task_id = %(text)s::text AND {IS_FOUND_BY_TASK_ID}
    ) callers
""")
# Beyond this, it is quicker to read every operation.
_MOST_UNREAD = 1_000_000


def refresh(executor: Executor, blocks: Iterable[int]) -> None:
    executor.run(_REFRESH, blocks=sorted(blocks))


def spans_to_read(executor: Executor, text: str) -> Iterator[tuple[int, int]]:
    """Of ids, the highest first. No operation outside them matches."""
    provider_key, lower = PROVIDER_KEY.fullmatch(text), text.translate(_LOWER)
    # First, since the sweeper may index them in the meantime.
    held = "" if provider_key else lower
    [(unindexed, recent)] = executor.run(_UNINDEXED, most=_MOST_UNREAD, held=held)
    parts = sorted(filter(None, re.split(_SEPARATOR, lower)), key=len, reverse=True)
    digest = provider_key and provider_key[1][:8]
    rows = executor.run(_INDEXED, text=text, parts=parts, digest=digest)
    rows += executor.run(_OF_CALLER, text=text)
    blocks = {*(block for (block,) in rows), *(recent or ())} - {None}
    runs = [[0, unindexed - 1]] if unindexed else []
    for block in sorted(blocks):
        if runs and block <= runs[-1][1] + 1:
            runs[-1][1] = max(block, runs[-1][1])
        else:
            runs.append([block, block])
    # The planner may read a span whole, so a common word must fill its page from a short one.
    most = 4
    for first, last in reversed(runs):
        end = last + 1
        while end > first:
            start = max(first, end - most)
            yield start * BLOCK, end * BLOCK - 1
            end, most = start, most * 2 if start > first else most


def matches(text: str) -> ColumnElement[bool]:
    """The test itself. A key must hold the text with no letter or digit cut in two."""
    it, lower = operations.c, text.translate(_LOWER)
    callers = select(duplicates.c.key).where(duplicates.c.task_id == text).scalar_subquery()
    found = ((it.task_id == text) & it.parent.is_(None)) | (it.key == callers)
    if re.sub(_SEPARATOR, "", text):
        before = "" if re.match(_SEPARATOR, text[0]) else f"(^|{_SEPARATOR})"
        after = "" if re.match(_SEPARATOR, text[-1]) else f"($|{_SEPARATOR})"
        pattern = before + re.sub(_SEPARATOR, lambda it: f"\\u{ord(it[0]):04x}", lower) + after
        key = func.lower(it.key)
        found |= (func.strpos(key, lower) > 0) & key.regexp_match(pattern)
    if provider_key := PROVIDER_KEY.fullmatch(text):
        first: ColumnElement[Any] = literal_column(_FIRST_GENERATION)
        generations = func.generate_series(first, literal_column("generation")).alias("its")
        digest = func.substr(column(_digest("its"), is_literal=True), 1, 20)
        found |= exists().select_from(generations).where(digest == bytes.fromhex(provider_key[1]))
    return found
