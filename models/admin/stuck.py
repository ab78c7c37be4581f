"""Work that cannot go on. Unless told to read `everything`, no cost here grows with a backlog."""

from typing import NamedTuple

from ..liveness.served_queues import SERVED
from ..outbox import DUE, IS_STRANDED, SENT, TAKEN, WAITING_STATES, WITHDRAWN, Obstacle
from ..postgres.statement import NOW, Executor, Statement, after
from .lines import IS_PAUSED

_AT_EACH_END = 2_000


class Stuck(NamedTuple):
    """Operations or messages that one thing holds up."""

    obstacle: Obstacle
    name: str  # their task; or their queue, if nobody serves it
    number: int
    example_key: str | None  # None for a plain task or a canvas
    error: str | None


def _ends(table: str, columns: str, ranges: list[str], order: str) -> str:
    """What is stuck is new, or is left behind as the rest moves on.

    A range of one state makes the planner walk that index, whatever it believes of the table.
    """
    return " UNION ".join(
        f"""(
            SELECT {columns} FROM {{schema}}.{table} WHERE {within}
            ORDER BY state {way}, {order} {way} LIMIT {_AT_EACH_END}
        )"""
        for within in ranges
        for way in ("ASC", "DESC")
    )


def _query(operations: str, messages: str, stranded: str) -> Statement:
    named = " ".join(
        f"WHEN starts_with(m.error, '{obstacle.preamble}') THEN '{obstacle}'"
        for obstacle in Obstacle
        if obstacle.preamble
    )
    # A message keeps its error while it is tried again, and until it has been answered.
    return Statement(f"""
        WITH messages AS NOT MATERIALIZED ({messages}), found AS (
            SELECT '{Obstacle.NO_MESSAGE}' AS obstacle, task AS name, key, NULL AS error
            FROM ({operations}) o WHERE {stranded}
            UNION ALL
            SELECT CASE {named} ELSE '{Obstacle.MISFIT}' END, m.task, m.key, m.error
            FROM messages m WHERE m.error IS NOT NULL AND m.state IN ({DUE}, {SENT}, {TAKEN})
                AND (m.state = {DUE} OR NOT starts_with(m.error, '{Obstacle.UNPUBLISHED.preamble}'))
                AND coalesce((
                    SELECT o.due_at IS NOT NULL
                        OR m.state = {DUE} AND o.state NOT IN ('running', {WITHDRAWN})
                    FROM {{schema}}.operations o WHERE o.key = m.key
                ), true)
            UNION ALL
            SELECT '{Obstacle.UNSERVED_QUEUE}', queue, key, NULL FROM messages
            WHERE state = {SENT} AND queue IS NOT NULL AND queue NOT IN ({SERVED})
                AND NOT {IS_PAUSED}
                AND created_at < {after("-%(silence)s::float8")} AND NOT coalesce((
                    SELECT o.state IN ('running', {WITHDRAWN})
                    FROM {{schema}}.operations o WHERE o.key = messages.key
                ), false)
        )
        SELECT obstacle, name COLLATE "C", count(*), min(key), min(error) FROM found
        GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2
    """)


_OPERATION = "key, task, task_id, state, due_at, parent"
_MESSAGE = "id, key, task, state, queue, error, created_at"
_AT_THE_ENDS = _query(
    _ends(
        "operations",
        _OPERATION,
        [f"state BETWEEN {s} AND {s} AND state <> 'succeeded'" for s in WAITING_STATES],
        "id",
    ),
    _ends(
        "outbox",
        _MESSAGE,
        # One that was turned away is due again soon, before most of what is scheduled.
        [f"state = {DUE} AND since {side} {NOW}" for side in ("<=", ">")]
        + [f"state = {state}" for state in (SENT, TAKEN)],
        "since",
    ),
    IS_STRANDED,
)
# Without its OFFSET, the planner is free to join the two tables whole.
_EVERYWHERE = _query(
    f"SELECT {_OPERATION} FROM {{schema}}.operations WHERE state IN ({', '.join(WAITING_STATES)})",
    f"SELECT {_MESSAGE} FROM {{schema}}.outbox",
    IS_STRANDED.replace("OFFSET 0", ""),
)


def find(executor: Executor, silence: float, *, everything: bool) -> list[Stuck]:
    """A queue is unserved if no worker has spoken for it in `silence` seconds."""
    rows = executor.run(_EVERYWHERE if everything else _AT_THE_ENDS, silence=silence)
    return [Stuck(Obstacle(obstacle), *rest) for obstacle, *rest in rows]
