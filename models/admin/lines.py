"""How much waits at the gates. Every count stops at a bound, and is then a lower one."""

from ..flow.gates import RATE, RESTORE, TASK
from ..outbox import IS_HELD
from ..postgres.statement import NOW, Executor, Statement, opaque

LONGEST_COUNTED = 10_000
_PENDING_READ = 50_000

# As SQL: whether a person has paused the row's `task`. The gates are read once.
IS_PAUSED = f"""task COLLATE "C" = ANY(ARRAY(
    SELECT substr(name, {len(TASK) + 1}) FROM {{schema}}.gates
    WHERE name > '{TASK}' AND paused_at IS NOT NULL
))"""

_PENDING = Statement(f"""
    WITH oldest AS MATERIALIZED (
        SELECT task, parent, created_at FROM {{schema}}.operations
        WHERE state BETWEEN 'pending' AND 'pending' AND state <> 'succeeded'
        ORDER BY state, id LIMIT {_PENDING_READ}
    )
    SELECT task, count(*), count(*) FILTER (WHERE parent IS NULL),
        count(*) FILTER (WHERE parent IS NULL AND created_at <= g.paused_at)
    FROM oldest LEFT JOIN {{schema}}.gates g ON g.name = '{RESTORE}' || task COLLATE "C"
    GROUP BY task
""")
_LENGTHS = Statement(f"""
    SELECT name, (
        SELECT count(*) FROM (
            SELECT FROM {{schema}}.outbox
            WHERE gate = name COLLATE "C" AND {IS_HELD} = 1 LIMIT {LONGEST_COUNTED}
        ) m
    ) FROM unnest({opaque("names", "text[]")}) name
""")
_RATE_KEYS = Statement(f"""
    SELECT count(*) FILTER (WHERE is_throttled),
        count(*) FILTER (WHERE NOT is_throttled AND EXISTS (
            SELECT FROM {{schema}}.outbox WHERE gate = g.name AND {IS_HELD} = 1 OFFSET 0
        )), count(*) < {LONGEST_COUNTED}
    FROM (
        SELECT name, coalesce(throttled_until > {NOW}, false) AS is_throttled FROM {{schema}}.gates
        WHERE look_at IS NOT NULL AND starts_with(name, '{RATE}')
        ORDER BY look_at DESC LIMIT {LONGEST_COUNTED}
    ) g
""")


def pending(executor: Executor) -> tuple[dict[str, int], bool]:
    """By the name of a task's or a restore's gate, and whether that is all.

    They include those whose messages have yet to reach the gate.
    """
    rows = executor.run(_PENDING)
    found = {TASK + task: number for task, _, number, _ in rows}
    found |= {RESTORE + task: older for task, _, _, older in rows}
    return found, sum(row[1] for row in rows) < _PENDING_READ


def lengths(executor: Executor, gates: list[str]) -> dict[str, int]:
    return dict(executor.run(_LENGTHS, names=gates)) if gates else {}


def rate_keys(executor: Executor) -> tuple[int, int, bool]:
    """How many are throttled, how many others have a line, and whether that is all."""
    [(throttled, with_a_line, is_all)] = executor.run(_RATE_KEYS)
    return throttled, with_a_line, is_all
