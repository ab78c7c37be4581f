"""Who waits for a seat under a concurrency key."""

from .operations import WAKES_AT
from .postgres.statement import NOW

# Parking sets this. One that was put off and has come due then stands in the order of the ids.
IN_LINE = f"updated_at = greatest(updated_at, least(due_at, {NOW}))"

# Spelled so that the planner can use no index but `operations_in_line`.
_IS_DUE = f"coalesce(due_at <= {NOW}, false) AND state IS NOT DISTINCT FROM 'pending'"


def first_in_line(concurrency_key: str, most: str) -> str:
    """A subquery for those that are due, by id. It reads none that is due later."""
    in_line, come_due = (
        f"""(
            SELECT id, key, task_id, lane_limit FROM {{schema}}.operations
            WHERE lane = {concurrency_key} AND {wakes} AND {_IS_DUE} ORDER BY id + 0 LIMIT {most}
        )"""
        for wakes in (
            f"{WAKES_AT} = '-infinity'",
            f"{WAKES_AT} > '-infinity' AND {WAKES_AT} <= {NOW}",
        )
    )
    return f"({in_line} UNION ALL {come_due} ORDER BY id LIMIT {most})"
