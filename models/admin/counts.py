"""Counts and ages for `status`, Flower and metrics. No cost here grows with the history."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from ..outbox import DUE, FIRST_IN_LINE, IS_DUE, LINE, LINES, SENT, MessageState
from ..postgres.statement import NOW, Executor, Statement
from ..states import State
from .lines import IS_PAUSED

# An exact count of succeeded operations would need a counter that every receipt queues behind.
COUNTED_UP_TO = 50_000
_PAGES_READ_WHOLE = 4_096
_PAGES_SAMPLED = 300
_MOST_ROWS_IN_A_PAGE = 291
_READS_SINGLE_PAGES_FROM = 140_000  # a server_version_num
_GROUPED_UP_TO = 10_000
_AT_EACH_END = 2_000
SCHEDULED = "scheduled"  # a message whose time has not come. It is counted apart from the due
# How a workflow's error begins while it waits for a person to settle a failed undo.
_FAILED_UNDO = "The undo"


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

    @property
    def is_failed_undo(self) -> bool:
        return self.error_type == _FAILED_UNDO


class Ages(NamedTuple):
    """In seconds; None if there is no such thing."""

    now: datetime
    oldest_due: float | None
    oldest_sent: float | None
    relay_seen: float | None
    relay_worker: str | None


def _bounded_counts(table: str, conditions: dict[str, str]) -> Statement:
    return Statement(
        " UNION ALL ".join(
            f"""SELECT '{state}', count(*) FROM (
                SELECT FROM {{schema}}.{table} WHERE {condition} LIMIT {COUNTED_UP_TO}
            ) found"""
            for state, condition in conditions.items()
        )
    )


def _random_sample(table: str, state: str) -> Statement:
    return Statement(f"""
        SELECT {state}, count(*) FROM {{schema}}.{table}
        TABLESAMPLE SYSTEM (%(percent)s::float4) REPEATABLE (0) GROUP BY 1
    """)


def _even_sample(table: str, state: str) -> Statement:
    """States lie together by age, so a few evenly spaced pages tell more than many random ones.

    The limit cuts nothing. It keeps the planner's guess below the cost at which it would compile.
    """
    return Statement(f"""
        SELECT state, count(*) FROM generate_series(0, %(sampled)s::int - 1) n, LATERAL (
            SELECT (2 * n + 1) * %(pages)s::bigint / (2 * %(sampled)s::int) AS page
        ) spaced, LATERAL (
            SELECT {state} AS state FROM {{schema}}.{table}
            WHERE ctid >= ('(' || page || ',0)')::tid AND ctid < ('(' || page + 1 || ',0)')::tid
            LIMIT {_MOST_ROWS_IN_A_PAGE}
        ) found GROUP BY state
    """)


class _Table:
    def __init__(
        self, name: str, states: tuple[str, ...], indexed: dict[str, str], state: str = "state"
    ) -> None:
        """`indexed` has a condition for each state that an index finds. `state` labels a row."""
        self.name, self.states = name, states
        self.indexed = _bounded_counts(name, indexed)
        self.random_sample = _random_sample(name, state)
        self.even_sample = _even_sample(name, state)


def _is(states: Iterable[str]) -> dict[str, str]:
    return {str(state): f"state = '{state}'" for state in states}


_OPERATIONS = _Table(
    "operations", tuple(map(str, State)), _is(s for s in State if s is not State.SUCCEEDED)
)
# As a subquery, the clock is read once and not for each row.
_IS_LATER = f"state = {DUE} AND since > (SELECT {NOW})"
MESSAGE_STATE = f"CASE WHEN {_IS_LATER} THEN '{SCHEDULED}' ELSE state END"
_OUTBOX = _Table(
    "outbox",
    (*map(str, MessageState), SCHEDULED),
    {
        **_is(MessageState),
        str(MessageState.DUE): f"state = {DUE} AND since <= (SELECT {NOW})",
        SCHEDULED: _IS_LATER,
    },
    MESSAGE_STATE,
)
# A pending step has no message of its own: it waits for its workflow's next attempt.
_WAITS_AS = f"""CASE WHEN state <> 'pending' THEN NULL WHEN parent IS NOT NULL THEN 'steps'
    WHEN waits_for <> '' AND due_at > (SELECT {NOW}) THEN 'workflows' END"""
_WAITING = _Table("operations", ("workflows", "steps"), {}, _WAITS_AS)
_ALL_WAITING = Statement(
    f"SELECT {_WAITS_AS}, count(*) FROM {{schema}}.operations WHERE state = 'pending' GROUP BY 1"
)

_PAGES = Statement("""
    SELECT pg_relation_size(('{schema}.' || %(table)s::text)::regclass)
        / current_setting('block_size')::int, current_setting('server_version_num')::int
""")


def _first_not_paused(way: str) -> str:
    """Among those at one end of the line `name`."""
    return f"""(
        SELECT min(since) FROM (
            SELECT since, task FROM {{schema}}.outbox WHERE {IS_DUE} AND {LINE} = name
            ORDER BY {LINE} {way}, since {way} LIMIT {_AT_EACH_END}
        ) one_end WHERE since <= {NOW} AND NOT {IS_PAUSED}
    )"""


# What is paused waits for a person, wherever its message is.
# A backlog behind messages that are in the broker waits for workers, as they do, not for a relay.
_AGES = Statement(f"""
    WITH {LINES}, waiting AS (
        SELECT name, {FIRST_IN_LINE} AS since, name <> '' AND name = ANY(ARRAY(
            SELECT DISTINCT {LINE} FROM {{schema}}.outbox WHERE state = {SENT}
        )) AS is_backlog FROM lines
    )
    SELECT {NOW}, (
        SELECT extract(epoch FROM {NOW} - min(since))::float8 FROM waiting
        WHERE since <= {NOW} AND NOT is_backlog
    ), (
        SELECT extract(epoch FROM {NOW} - least(
            (
                SELECT since FROM {{schema}}.outbox WHERE state = {SENT} AND NOT {IS_PAUSED}
                ORDER BY since LIMIT 1
            ), (
                SELECT min(coalesce({_first_not_paused("ASC")}, {_first_not_paused("DESC")}))
                FROM waiting WHERE is_backlog
            )
        ))::float8
    ), extract(epoch FROM {NOW} - taken_at)::float8, worker
    FROM (SELECT) always LEFT JOIN {{schema}}.turns ON chore = 'relay'
""")
ERROR_TYPE = f"""CASE WHEN undoing IS NOT NULL AND starts_with(error, '{_FAILED_UNDO} ')
    THEN '{_FAILED_UNDO}' ELSE split_part(left(coalesce(error, ''), 80), ':', 1) END"""
# Such a workflow is unknown too, but it is the step that a person settles.
_HAS_UNKNOWN_STEP = """EXISTS (
    SELECT FROM {schema}.operations step
    WHERE step.parent = o.key AND step.state IS NOT DISTINCT FROM 'outcome_unknown' OFFSET 0
)"""
_CAUSES = Statement(f"""
    SELECT task, error_type, count(*), min(updated_at), max(updated_at), min(key),
        substr(min(key || chr(1) || error), length(min(key)) + 2)
    FROM (
        SELECT key, task, left(coalesce(error, ''), 300) AS error, updated_at,
            {ERROR_TYPE} AS error_type
        FROM {{schema}}.operations o
        WHERE state BETWEEN %(state)s::text AND %(state)s::text AND state <> 'succeeded'
            AND NOT (state = 'outcome_unknown' AND {_HAS_UNKNOWN_STEP})
        ORDER BY state DESC, id DESC LIMIT {_GROUPED_UP_TO}
    ) newest
    GROUP BY 1, 2 ORDER BY error_type = '{_FAILED_UNDO}' DESC, 3 DESC, 1, 2 LIMIT %(limit)s::int
""")
_STAND_INS = Statement("""
    SELECT count(*) FROM (
        SELECT DISTINCT parent FROM (
            SELECT parent FROM {schema}.operations WHERE state = 'outcome_unknown'
            LIMIT %(most)s::int
        ) unknown WHERE parent IS NOT NULL
    ) step WHERE (SELECT state FROM {schema}.operations WHERE key = step.parent) = 'outcome_unknown'
""")
_OPEN_REVIEWS = Statement("SELECT count(*) FROM {schema}.reviews WHERE state = 'open'")


def operations_by_state(executor: Executor, *, exactly: bool = False) -> dict[str, Count]:
    """A workflow and its unknown step count as one unknown outcome."""
    found = _by_state(executor, _OPERATIONS, exactly)
    number, is_exact = found[State.OUTCOME_UNKNOWN]
    if number:
        read = number if is_exact else COUNTED_UP_TO
        [(stand_ins,)] = executor.run(_STAND_INS, most=read)
        found[State.OUTCOME_UNKNOWN] = Count(number - stand_ins * number // read, is_exact)
    return found


def messages_by_state(executor: Executor, *, exactly: bool = False) -> dict[str, Count]:
    return _by_state(executor, _OUTBOX, exactly)


def waiting(executor: Executor, pending: Count) -> dict[str, Count]:
    """The workflows and the steps that wait. They are read one by one if the pending were."""
    found: dict[str, int] = {}
    if not pending.is_exact:
        [(pages, version)] = executor.run(_PAGES, table=_WAITING.name)
        found = _estimates(executor, _WAITING, pages, version)
    elif pending.number:
        found = dict(executor.run(_ALL_WAITING))
    return {
        kind: Count(min(found.get(kind, 0), pending.number), pending.is_exact)
        for kind in _WAITING.states
    }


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
    """Failed undos, then the commonest, among the newest in a state other than succeeded."""
    return [Cause(*row) for row in executor.run(_CAUSES, state=str(state), limit=limit)]


def open_reviews(executor: Executor) -> int:
    return int(executor.run(_OPEN_REVIEWS)[0][0])
