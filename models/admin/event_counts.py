"""Counts a stretch of the event log, for metrics."""

from typing import NamedTuple

from ..events import PROVISIONAL
from ..postgres.statement import Executor, Statement


class EventCount(NamedTuple):
    type: str
    task: str | None
    is_ok: bool
    events: int
    last_cursor: int


_AFTER = Statement(f"""
    SELECT type, data ->> 'task', data @> jsonb_build_object('ok', true), count(*), max(position)
    FROM (
        SELECT position, type, data FROM {{schema}}.events
        WHERE position > %(cursor)s::bigint AND position < {PROVISIONAL}
        ORDER BY position LIMIT %(limit)s::int
    ) stretch
    GROUP BY 1, 2, 3
""")


def after(executor: Executor, cursor: int, limit: int) -> list[EventCount]:
    return [EventCount(*row) for row in executor.run(_AFTER, cursor=cursor, limit=limit)]
