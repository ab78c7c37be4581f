"""Counts and ages for `status`, Flower and metrics. No cost here grows with the history."""

from datetime import datetime
from typing import NamedTuple

from .statement import NOW, Executor, Statement
from .states import State

# An exact count of succeeded operations would need a counter that every receipt queues behind.
COUNTED_UP_TO = 50_000
_PAGES_READ_WHOLE = 4_096
_PAGES_SAMPLED = 1_500
_GROUPED_UP_TO = 10_000

OUTBOX_STATES = ("due", "sent", "taken", "parked", "kept")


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


def _sample(table: str) -> Statement:
    return Statement(f"""
        SELECT state, count(*) FROM {{schema}}.{table}
        TABLESAMPLE SYSTEM (%(percent)s::float4) REPEATABLE (0) GROUP BY state
    """)


class _Table(NamedTuple):
    name: str
    states: tuple[str, ...]
    indexed: Statement
    sample: Statement


_INDEXED_STATES = tuple(str(state) for state in State if state is not State.SUCCEEDED)
_OPERATIONS = _Table(
    "operations",
    tuple(map(str, State)),
    _bounded_counts("operations", _INDEXED_STATES),
    _sample("operations"),
)
_OUTBOX = _Table(
    "outbox", OUTBOX_STATES, _bounded_counts("outbox", OUTBOX_STATES), _sample("outbox")
)

_PAGES = Statement("""
    SELECT pg_relation_size(('{schema}.' || %(table)s::text)::regclass)
        / current_setting('block_size')::int
""")
_AGES = Statement(f"""
    SELECT {NOW}, (
        SELECT extract(epoch FROM {NOW} - min(since))::float8 FROM {{schema}}.outbox
        WHERE state = 'due' AND since <= {NOW}
    ), (
        SELECT extract(epoch FROM {NOW} - min(since))::float8 FROM {{schema}}.outbox
        WHERE state = 'sent'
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
    [(pages,)] = executor.run(_PAGES, table=table.name)
    if exactly or pages <= _PAGES_READ_WHOLE:
        whole: dict[str, int] = dict(executor.run(table.sample, percent=100))
        return {state: Count(whole.get(state, 0)) for state in table.states}
    share = _PAGES_SAMPLED / pages
    counted: dict[str, int] = dict(executor.run(table.indexed))
    sampled: dict[str, int] = dict(executor.run(table.sample, percent=100 * share))
    return {
        state: Count(counted[state])
        if counted.get(state, COUNTED_UP_TO) < COUNTED_UP_TO
        else Count(max(counted.get(state, 0), round(sampled.get(state, 0) / share)), False)
        for state in table.states
    }


def ages(executor: Executor) -> Ages:
    return Ages(*executor.run(_AGES)[0])


def causes(executor: Executor, state: State, limit: int) -> list[Cause]:
    """The commonest first, among the newest operations in a state other than succeeded."""
    return [Cause(*row) for row in executor.run(_CAUSES, state=str(state), limit=limit)]


def open_reviews(executor: Executor) -> int:
    return int(executor.run(_OPEN_REVIEWS)[0][0])
