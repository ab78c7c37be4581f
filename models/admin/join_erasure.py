"""What `forget` and `prune` do to joins, and what joins keep them from doing.

A join's payload goes when it fires. So one is left only in a join that is live or has failed.
"""

from datetime import datetime

from ..joins import GROUP, JOIN, UNFINISHED, Join
from ..postgres.statement import NOW, Executor, Statement

# A group's `then` gets only counts.
_NEEDS_RECEIPTS = f"(j.kind <> '{GROUP}' AND j.fired_at IS NULL AND j.erased_at IS NULL)"
_IS_QUIET = f"""
    j.created_at < %(cutoff)s::timestamptz
    AND NOT EXISTS (SELECT FROM {{schema}}.join_changes WHERE join_id = j.id OFFSET 0)
    AND NOT EXISTS (
        SELECT FROM {{schema}}.join_counts WHERE join_id = j.id AND (
            changed_at >= %(cutoff)s::timestamptz OR due_at IS NOT NULL OR counts {UNFINISHED}
        ) OFFSET 0
    )
"""
_IS_ERASABLE = f"(j.payload IS NOT NULL AND j.failed_at IS NOT NULL AND {_IS_QUIET})"
_IS_DROPPABLE = f"""((
    coalesce(j.fired_at, j.failed_at, j.erased_at) IS NOT NULL
    OR (j.kind = '{GROUP}' AND j.closed_at IS NULL)
) AND {_IS_QUIET})"""


def _in_a_join(condition: str) -> str:
    return f"""EXISTS (
        SELECT FROM {{schema}}.join_members m, LATERAL (
            SELECT FROM {{schema}}.joins j WHERE j.id = m.join_id AND {condition} OFFSET 0
        ) holder WHERE m.key = o.key OFFSET 0
    )"""


# These are about an operation `o`. A forecast allows for the joins that pruning will take first.
RECEIPT_IS_NEEDED = _in_a_join(_NEEDS_RECEIPTS)
KEY_IS_NEEDED = _in_a_join("true")
RECEIPT_WILL_BE_NEEDED = _in_a_join(f"{_NEEDS_RECEIPTS} AND NOT {_IS_ERASABLE}")
KEY_WILL_BE_NEEDED = _in_a_join(f"NOT {_IS_DROPPABLE}")

_ITS_JOINS = f"""
    FROM {{schema}}.joins j WHERE {_NEEDS_RECEIPTS}
        AND id = ANY(ARRAY(SELECT join_id FROM {{schema}}.join_members WHERE key = %(key)s::text))
    ORDER BY id
"""
_LOCK_WAITING_FOR = Statement(f"SELECT 1 {_ITS_JOINS} FOR UPDATE")
_WAITING_FOR = Statement(f"SELECT {JOIN} {_ITS_JOINS}")
_ERASED = f"payload = NULL, erased_at = {NOW}"
_ERASE = Statement(f"UPDATE {{schema}}.joins SET {_ERASED} WHERE id = %(id)s::text")
_ERASE_OLD = Statement(f"""
    UPDATE {{schema}}.joins SET {_ERASED} WHERE id = ANY(ARRAY(
        SELECT id FROM {{schema}}.joins j WHERE {_IS_ERASABLE}
        LIMIT %(limit)s::int FOR UPDATE OF j SKIP LOCKED
    )) RETURNING 1
""")
_COUNT_ERASABLE = Statement(f"SELECT count(*) FROM {{schema}}.joins j WHERE {_IS_ERASABLE}")
_COUNT_DROPPABLE = Statement(f"SELECT count(*) FROM {{schema}}.joins j WHERE {_IS_DROPPABLE}")
_DROPPABLE = Statement(f"""
    SELECT id FROM {{schema}}.joins j WHERE id > %(after)s::text AND {_IS_DROPPABLE}
    ORDER BY id LIMIT %(limit)s::int
""")
# Of members that have ended, only a failed one can move again.
_LOCK_FAILED_MEMBERS = Statement("""
    SELECT count(*) FROM {schema}.join_members m, LATERAL (
        SELECT FROM {schema}.operations
        WHERE key = m.key AND state IS NOT DISTINCT FROM 'failed' FOR SHARE
    ) o WHERE join_id = %(id)s::text
""")
_DROP = Statement(f"""
    WITH dropped AS (
        DELETE FROM {{schema}}.joins j WHERE id = %(id)s::text AND {_IS_DROPPABLE} RETURNING id
    ), members AS (
        DELETE FROM {{schema}}.join_members WHERE join_id = (SELECT id FROM dropped)
    ), counts AS (
        DELETE FROM {{schema}}.join_counts WHERE join_id = (SELECT id FROM dropped)
    )
    SELECT 1 FROM dropped
""")


def lock_waiting_for(transaction: Executor, key: str) -> list[Join]:
    """Those that would hand this operation's receipt on, if they fired."""
    if not transaction.run(_LOCK_WAITING_FOR, key=key):
        return []
    return [Join.of(row) for row in transaction.run(_WAITING_FOR, key=key)]


def erase(transaction: Executor, id_: str) -> None:
    transaction.run(_ERASE, id=id_)


def erase_old(executor: Executor, cutoff: datetime, limit: int) -> int:
    return len(executor.run(_ERASE_OLD, cutoff=cutoff, limit=limit))


def count_old(executor: Executor, cutoff: datetime, *, to_drop: bool) -> int:
    statement = _COUNT_DROPPABLE if to_drop else _COUNT_ERASABLE
    return int(executor.run(statement, cutoff=cutoff)[0][0])


def droppable(executor: Executor, cutoff: datetime, after: str, limit: int) -> list[str]:
    return [id_ for (id_,) in executor.run(_DROPPABLE, cutoff=cutoff, after=after, limit=limit)]


def drop(transaction: Executor, id_: str, cutoff: datetime) -> bool:
    """It must be locked. False if it has come to life again."""
    transaction.run(_LOCK_FAILED_MEMBERS, id=id_)
    return bool(transaction.run(_DROP, id=id_, cutoff=cutoff))
