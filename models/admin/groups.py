"""Listing groups, newest first."""

from ..joins import COUNTS, GROUP, JOIN, UNFINISHED, Join, id_of_group
from ..postgres.statement import Executor, Statement

_IS_GROUP = f"join_id >= '{GROUP}:' AND join_id < '{GROUP};'"
_AFTER = """(created_at, id) < (
    coalesce((SELECT created_at FROM {schema}.joins WHERE id = %(after)s::text), 'infinity'),
    coalesce(%(after)s::text, '')
)"""
_ALL = Statement(f"""
    SELECT {JOIN} FROM {{schema}}.joins j WHERE kind = '{GROUP}' AND {_AFTER}
    ORDER BY created_at DESC, id DESC LIMIT %(limit)s::int
""")
# It starts from what is under way, so that the groups of the past cost nothing.
_UNFINISHED = Statement(f"""
    SELECT {JOIN} FROM (
        SELECT found.* FROM (
            SELECT join_id FROM {{schema}}.join_counts WHERE counts {UNFINISHED}
            UNION SELECT join_id FROM {{schema}}.join_changes
            UNION SELECT id FROM {{schema}}.joins WHERE payload IS NOT NULL
        ) busy, LATERAL (SELECT * FROM {{schema}}.joins WHERE id = join_id OFFSET 0) found
        WHERE {_IS_GROUP} AND {_AFTER} ORDER BY created_at DESC, id DESC OFFSET 0
    ) j WHERE payload IS NOT NULL OR {COUNTS} {UNFINISHED}
    ORDER BY created_at DESC, id DESC LIMIT %(limit)s::int
""")


def newest(executor: Executor, limit: int, after: str | None, *, unfinished: bool) -> list[Join]:
    """An unfinished one has a member that has not ended, or a `then` that is not yet recorded."""
    last = None if after is None else id_of_group(after)
    rows = executor.run(_UNFINISHED if unfinished else _ALL, limit=limit, after=last)
    return [Join.of(row) for row in rows]
