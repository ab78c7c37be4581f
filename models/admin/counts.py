"""Counts and ages for `status`, Flower and metrics. No cost here grows with the history."""

from datetime import datetime
from typing import NamedTuple

from ..outbox import FIRST_IN_LINE, LINE, LINES, SENT, MessageState
from ..postgres.statement import NOW, Executor, Statement
from ..states import State

# An exact count of succeeded operations would need a counter that every receipt queues behind.
COUNTED_UP_TO = 50_000
_PAGES_READ_WHOLE = 4_096
_PAGES_SAMPLED = 300
_MOST_ROWS_IN_A_PAGE = 291
_READS_SINGLE_PAGES_FROM = 140_000  # a server_version_num
_GROUPED_UP_TO = 10_000


class Count(NamedTuple):
    number: int
    is_exact: bool = True


class Cause(NamedTuple):
    """Operations of one task that ended with one type of error."""

    task: str
    error_type: str
    operations: int
    first_at: datetime
    last_at: datetime
    example_key: str
    example_error: str | None


class Ages(NamedTuple):
    """In seconds; None if there is no such thing."""

    now: datetime
    oldest_due: float | None
    oldest_sent: float | None
    relay_seen: float | None
    relay_worker: str | None


def _bounded_counts(table: str, states: tuple[str, ...]) -> Statement:
    return Statement(
        " UNION ALL ".join(
            f"""SELECT '{state}', count(*) FROM (
                SELECT FROM {{schema}}.{table} WHERE state = '{state}' LIMIT {COUNTED_UP_TO}
            ) found"""
            for state in states
        )
    )


def _random_sample(table: str) -> Statement:
    return Statement(f"""
        SELECT state, count(*) FROM {{schema}}.{table}
        TABLESAMPLE SYSTEM (%(percent)s::float4) REPEATABLE (0) GROUP BY state
    """)


def _even_sample(table: str) -> Statement:
    """States lie together by age, so a few evenly spaced pages tell more than many random ones.

    The limit cuts nothing. It keeps the planner's guess below the cost at which it would compile.
    """
    return Statement(f"""
        SELECT state, count(*) FROM generate_series(0, %(sampled)s::int - 1) n, LATERAL (
            SELECT (2 * n + 1) * %(pages)s::bigint / (2 * %(sampled)s::int) AS page
        ) spaced, LATERAL (
            SELECT state FROM {{schema}}.{table}
            WHERE ctid >= ('(' || page || ',0)')::tid AND ctid < ('(' || page + 1 || ',0)')::tid
            LIMIT {_MOST_ROWS_IN_A_PAGE}
        ) found GROUP BY state
    """)


class _Table:
    def __init__(self, name: str, states: tuple[str, ...], unindexed: str | None = None) -> None:
        self.name, self.states = name, states
        self.indexed = _bounded_counts(name, tuple(s for s in states if s != unindexed))
        self.random_sample, self.even_sample = _random_sample(name), _even_sample(name)


_OPERATIONS = _Table("operations", tuple(map(str, State)), unindexed=State.SUCCEEDED)
_OUTBOX = _Table("outbox", tuple(map(str, MessageState)))

_PAGES = Statement("""
    SELECT pg_relation_size(('{schema}.' || %(table)s::text)::regclass)
        / current_setting('block_size')::int, current_setting('server_version_num')::int
""")
# A backlog behind messages that are in the broker waits for workers, as they do, not for a relay.
_AGES = Statement(f"""
    WITH {LINES}, waiting AS (
        SELECT {FIRST_IN_LINE} AS since, name <> '' AND name = ANY(ARRAY(
            SELECT DISTINCT {LINE} FROM {{schema}}.outbox WHERE state = {SENT}
        )) AS is_backlog FROM lines
    )
    SELECT {NOW}, (
        SELECT extract(epoch FROM {NOW} - min(since))::float8 FROM waiting
        WHERE since <= {NOW} AND NOT is_backlog
    ), (
        SELECT extract(epoch FROM {NOW} - least(
            min(since), (SELECT min(since) FROM waiting WHERE is_backlog)
        ))::float8 FROM {{schema}}.outbox WHERE state = {SENT}
    ), extract(epoch FROM {NOW} - taken_at)::float8, worker
    FROM (SELECT) always LEFT JOIN {{schema}}.turns ON chore = 'relay'
""")
_CAUSES = Statement(f"""
    SELECT task, left(split_part(coalesce(error, ''), ':', 1), 80), count(*), min(updated_at),
        max(updated_at), min(key), substr(min(key || chr(1) || error), length(min(key)) + 2)
    FROM (
        SELECT key, task, left(coalesce(error, ''), 300) AS error, updated_at
        FROM {{schema}}.operations
        WHERE state BETWEEN %(state)s::text AND %(state)s::text AND state <> 'succeeded'
        ORDER BY state DESC, id DESC LIMIT {_GROUPED_UP_TO}
    ) newest
    GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT %(limit)s::int
""")
_OPEN_REVIEWS = Statement("SELECT count(*) FROM {schema}.reviews WHERE state = 'open'")


def operations_by_state(executor: Executor, *, exactly: bool = False) -> dict[str, Count]:
    return _by_state(executor, _OPERATIONS, exactly)


def messages_by_state(executor: Executor, *, exactly: bool = False) -> dict[str, Count]:
    return _by_state(executor, _OUTBOX, exactly)


def _by_state(executor: Executor, table: _Table, exactly: bool) -> dict[str, Count]:
    """A small table is read whole. In a large one, what no index counts quickly is sampled."""
    [(pages, version)] = executor.run(_PAGES, table=table.name)
    if exactly or pages <= _PAGES_READ_WHOLE:
        whole: dict[str, int] = dict(executor.run(table.random_sample, percent=100))
        return {state: Count(whole.get(state, 0)) for state in table.states}
    counted: dict[str, int] = dict(executor.run(table.indexed))
    large = [state for state in table.states if counted.get(state, COUNTED_UP_TO) >= COUNTED_UP_TO]
    estimates = _estimates(executor, table, pages, version) if large else {}
    return {
        state: Count(max(counted.get(state, 0), estimates.get(state, 0)), False)
        if state in large
        else Count(counted[state])
        for state in table.states
    }


def _estimates(executor: Executor, table: _Table, pages: int, version: int) -> dict[str, int]:
    share = _PAGES_SAMPLED / pages
    if version >= _READS_SINGLE_PAGES_FROM:
        rows = executor.run(table.even_sample, pages=pages, sampled=_PAGES_SAMPLED)
    else:
        rows = executor.run(table.random_sample, percent=100 * share)
    return {state: round(number / share) for state, number in rows}


def ages(executor: Executor) -> Ages:
    return Ages(*executor.run(_AGES)[0])


def causes(executor: Executor, state: State, limit: int) -> list[Cause]:
    """The commonest first, among the newest operations in a state other than succeeded."""
    return [Cause(*row) for row in executor.run(_CAUSES, state=str(state), limit=limit)]


def open_reviews(executor: Executor) -> int:
    return int(executor.run(_OPEN_REVIEWS)[0][0])
