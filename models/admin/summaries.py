"""How far the sweeper has read the event log for search and charts, and each task's figures."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, DateTime, Double, Integer, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import NEED_NOT_BE_DURABLE, NOW, Executor, Statement
from .key_index import BLOCK

# The length of a period in seconds, and how many of them are kept.
HOUR, DAY = (60, 60), (1_800, 48)

summary_cursor = Table(
    "summary_cursor",
    metadata,
    Column("only_row", Boolean, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("unindexed_blocks", BigInteger, nullable=False),  # the lowest, which no event leads to
)
_SUMS = ("succeeded", "failed", "unknown", "retried", "waits", "waited", "runs", "ran")
_MAXIMA = ("longest_wait", "longest_run")
task_periods = Table(
    "task_periods",
    metadata,
    Column("seconds", Integer, primary_key=True),
    Column("began_at", DateTime(timezone=True), primary_key=True),
    Column("task", Text(collation="C"), primary_key=True),
    *(Column(n, Double if n in ("waited", "ran") else BigInteger, nullable=False) for n in _SUMS),
    *(Column(name, Double) for name in _MAXIMA),
)


class Progress(NamedTuple):
    position: int
    unindexed_blocks: int
    latest: int  # the last cursor that an event has been given
    blocks: int  # that there are


class Period(NamedTuple):
    task: str
    began_at: datetime
    succeeded: int
    failed: int
    unknown: int
    retried: int
    waits: int
    waited: float
    runs: int
    ran: float
    longest_wait: float | None
    longest_run: float | None


def _start(moment: str, seconds: str) -> str:
    return f"to_timestamp(floor(date_part('epoch', {moment}) / {seconds}) * {seconds})"


_LATEST = "coalesce((SELECT position FROM {schema}.last_cursor WHERE only_row), 0)"
_LENGTHS = f"(VALUES {HOUR}, {DAY}) lengths(seconds, kept)"
_OLDEST = f"{NOW} - make_interval(secs => seconds * (kept + 1))"
_IS_BEHIND = Statement(f"""
    SELECT coalesce((
        SELECT position < {_LATEST} OR unindexed_blocks > 0
        FROM {{schema}}.summary_cursor WHERE only_row
    ), true)
""")
_START = Statement("""
    INSERT INTO {schema}.summary_cursor (position, unindexed_blocks) SELECT 0, 0
    WHERE NOT EXISTS (SELECT FROM {schema}.summary_cursor WHERE only_row) ON CONFLICT DO NOTHING
""")
_LOCK = Statement(f"""
    SELECT position, unindexed_blocks, {_LATEST},
        coalesce((SELECT max(id) / {BLOCK} + 1 FROM {{schema}}.operations), 0)
    FROM {{schema}}.summary_cursor WHERE only_row FOR UPDATE SKIP LOCKED
""")
# A crash that loses this loses the sums with it, and the same events are read again.
_ADVANCE = Statement(f"""
    UPDATE {{schema}}.summary_cursor
    SET position = %(position)s::bigint, unindexed_blocks = %(unindexed_blocks)s::bigint
    WHERE only_row RETURNING {NEED_NOT_BE_DURABLE}
""")
_ENDINGS = """('operation.pending', 'operation.succeeded', 'operation.failed',
    'operation.outcome_unknown', 'operation.aborted', 'operation.cancelled')"""
# An event ends an attempt if the change of state before it was the claim. For a first attempt that
# has simply succeeded, the operation's row has that time, which saves the search.
_ADD = Statement(f"""
    WITH stretch AS MATERIALIZED (
        SELECT position, type, key, at, data FROM {{schema}}.events
        WHERE position > %(after)s::bigint AND position <= %(last)s::bigint
    ), moves AS MATERIALIZED (
        SELECT o.id, o.task, o.parent, e.type, e.at, e.data ? 'error' AS has_error,
            CASE WHEN type = 'operation.running' AND data -> 'attempt' = '1'
                THEN date_part('epoch', at - first_due_at) END AS waited,
            date_part('epoch', at - CASE
                WHEN parent IS NOT NULL OR type NOT IN {_ENDINGS} OR data -> 'attempt' = '0'
                    THEN NULL
                WHEN type = 'operation.succeeded' AND revision <= 3 AND attempt = 1
                    AND NOT maybe_applied THEN window_from
                ELSE (
                    WITH earlier AS MATERIALIZED (
                        SELECT position, type, at FROM {{schema}}.events WHERE key = e.key
                    )
                    SELECT CASE WHEN type = 'operation.running' THEN at END FROM earlier
                    WHERE position < e.position
                        AND (type = 'operation.running' OR type IN {_ENDINGS})
                    ORDER BY position DESC LIMIT 1
                )
            END) AS ran
        FROM stretch e, LATERAL (
            SELECT id, task, parent, first_due_at, window_from, revision, attempt, maybe_applied
            FROM {{schema}}.operations WHERE key = e.key OFFSET 0
        ) o WHERE type = 'operation.running' OR type IN {_ENDINGS}
    ), by_minute AS (
        SELECT task, {_start("at", str(HOUR[0]))} AS minute,
            count(*) FILTER (WHERE type = 'operation.succeeded') AS succeeded,
            count(*) FILTER (WHERE type IN ('operation.failed', 'operation.aborted')) AS failed,
            count(*) FILTER (WHERE type = 'operation.outcome_unknown') AS unknown,
            count(ran) FILTER (WHERE type = 'operation.pending' AND has_error) AS retried,
            count(waited) AS waits, coalesce(sum(waited), 0) AS waited, max(waited) AS longest_wait,
            count(ran) AS runs, coalesce(sum(ran), 0) AS ran, max(ran) AS longest_run
        FROM moves WHERE parent IS NULL AND (type <> 'operation.pending' OR ran IS NOT NULL)
        GROUP BY 1, 2
    ), added AS (
        INSERT INTO {{schema}}.task_periods AS p
            (seconds, began_at, task, {", ".join(_SUMS + _MAXIMA)})
        SELECT seconds, {_start("minute", "seconds")}, task,
            {", ".join([*(f"sum({it})" for it in _SUMS), *(f"max({it})" for it in _MAXIMA)])}
        FROM by_minute, {_LENGTHS} WHERE minute >= {_OLDEST} GROUP BY 1, 2, 3
        ON CONFLICT (seconds, began_at, task) DO UPDATE SET
            {", ".join(f"{it} = p.{it} + excluded.{it}" for it in _SUMS)},
            {", ".join(f"{it} = greatest(p.{it}, excluded.{it})" for it in _MAXIMA)}
    )
    SELECT (SELECT count(*) FROM stretch), ARRAY(
        SELECT DISTINCT id / {BLOCK} FROM moves
        WHERE type IN ('operation.pending', 'operation.running')
    )
""")
_DROP_OLD = Statement(f"""
    DELETE FROM {{schema}}.task_periods WHERE seconds = %(seconds)s::int
        AND began_at < {NOW} - make_interval(secs => %(seconds)s::int * (%(kept)s::int + 1))
""")
_PERIODS = Statement(f"""
    SELECT {", ".join(Period._fields)} FROM {{schema}}.task_periods
    WHERE seconds = %(seconds)s::int AND began_at >= %(since)s::timestamptz
        AND (task = %(task)s::text) IS NOT FALSE
""")
_TIMES = Statement(f"""
    SELECT {NOW}, (
        SELECT at FROM {{schema}}.events WHERE position > coalesce(
            (SELECT position FROM {{schema}}.summary_cursor WHERE only_row), 0
        ) ORDER BY position LIMIT 1
    )
""")


def is_behind(executor: Executor) -> bool:
    return bool(executor.run(_IS_BEHIND)[0][0])


def lock(transaction: Executor) -> Progress | None:
    """None while another worker has it."""
    transaction.run(_START)
    return next((Progress(*row) for row in transaction.run(_LOCK)), None)


def advance(transaction: Executor, position: int, unindexed_blocks: int) -> None:
    transaction.run(_ADVANCE, position=position, unindexed_blocks=unindexed_blocks)


def add(transaction: Executor, after: int, last: int) -> tuple[int, list[int]]:
    """Counts these events. Returns how many there were, and the blocks that may have changed."""
    for seconds, kept in (HOUR, DAY):
        transaction.run(_DROP_OLD, seconds=seconds, kept=kept)
    [(found, blocks)] = transaction.run(_ADD, after=after, last=last)
    return found, blocks


def times(executor: Executor) -> tuple[datetime, datetime | None]:
    """Now, and the time of the first event that has not been counted."""
    [(now, first_unread)] = executor.run(_TIMES)
    return now, first_unread


def periods(executor: Executor, seconds: int, since: datetime, task: str | None) -> list[Period]:
    return [Period(*row) for row in executor.run(_PERIODS, seconds=seconds, since=since, task=task)]
