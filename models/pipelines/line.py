"""The line in which runs wait: for the todos that theirs comes after, and for their turn."""

from typing import NamedTuple

from ..postgres.statement import Executor, Statement
from .runs import OWN_OPERATIONS

_LIVE = """
    {schema}.runs r JOIN {schema}.todos t ON t.id = r.todo_id
    WHERE r.ended_at IS NULL AND t.state IN ('open', 'running')
"""
_IS_IN_LINE = "(NOT r.admitted AND r.stage IN ('prepare', 'queued'))"


def _latest(keys: str) -> str:
    """For each key, as `named`, the todo that now stands for it: its last follow-up."""
    return f"""(
        WITH RECURSIVE chain AS (
            SELECT p.key AS named, p.id, p.key, p.pipeline, p.state, p.follow_up
            FROM {{schema}}.todos p WHERE p.key = ANY({keys})
            UNION ALL
            SELECT named, p.id, p.key, p.pipeline, p.state, p.follow_up
            FROM chain JOIN {{schema}}.todos p ON p.key = chain.follow_up
        )
        SELECT * FROM chain WHERE follow_up IS NULL
    ) latest"""


class Predecessor(NamedTuple):
    named: str
    key: str
    pipeline: str
    state: str
    is_started: bool
    branch: str | None
    commit: str | None


class Place(NamedTuple):
    run_id: str
    is_parked: bool


_LOCK = Statement(
    "SELECT pg_advisory_xact_lock(hashtextextended({channel} || ' line ' || %(name)s::text, 0))"
)
_AT_WORK = Statement(f"""
    SELECT count(*), count(*) FILTER (WHERE NOT EXISTS (
        SELECT FROM {{schema}}.operations o WHERE {OWN_OPERATIONS} AND o.state = 'running' OFFSET 0
    ))
    FROM {_LIVE} AND t.pipeline = %(name)s::text AND NOT {_IS_IN_LINE}
""")
_FRONT = Statement(f"""
    SELECT id, is_parked FROM (
        SELECT r.id, r.stage = 'queued' AS is_parked, t.predecessors
        FROM {_LIVE} AND t.pipeline = %(name)s::text AND {_IS_IN_LINE} ORDER BY t.position OFFSET 0
    ) t
    WHERE t.predecessors IS NULL
        OR NOT EXISTS (SELECT FROM {_latest("t.predecessors")} WHERE state <> 'done')
    LIMIT %(limit)s::bigint
""")
_WITH_PARKED = Statement(f"SELECT DISTINCT t.pipeline FROM {_LIVE} AND r.stage = 'queued'")
_HOPELESS = Statement(f"""
    SELECT t.key FROM {_LIVE} AND r.stage = 'queued' AND t.predecessors IS NOT NULL AND EXISTS (
        SELECT FROM {_latest("t.predecessors")} WHERE state IN ('cancelled', 'denied', 'expired')
    )
    LIMIT %(limit)s::int
""")
_PREDECESSORS = Statement(f"""
    SELECT named, key, pipeline, state, r.id IS NOT NULL, r.branch, r.head_commit
    FROM {_latest("%(keys)s::text[]")} LEFT JOIN LATERAL (
        SELECT * FROM {{schema}}.runs WHERE todo_id = latest.id ORDER BY number DESC LIMIT 1
    ) r ON true
""")
_TRY_LOCK_TODO = Statement("""
    SELECT 1 FROM {schema}.todos
    WHERE id = (SELECT todo_id FROM {schema}.runs WHERE id = %(run_id)s::text)
    FOR NO KEY UPDATE SKIP LOCKED
""")


def lock(executor: Executor, pipeline: str) -> None:
    """Whoever admits, parks or wakes a run takes this first, and then the todo's lock."""
    executor.run(_LOCK, name=pipeline)


def try_lock_todo(executor: Executor, run_id: str) -> bool:
    return bool(executor.run(_TRY_LOCK_TODO, run_id=run_id))


def at_work(executor: Executor, pipeline: str) -> tuple[int, int]:
    """How many of its runs are under way, and how many of those no worker has in hand."""
    [(active, idle)] = executor.run(_AT_WORK, name=pipeline)
    return active, idle


def front(executor: Executor, pipeline: str, limit: int | None) -> list[Place]:
    """The oldest runs in the line whose todos wait for no other."""
    return [Place(*row) for row in executor.run(_FRONT, name=pipeline, limit=limit)]


def pipelines_with_parked_runs(executor: Executor) -> list[str]:
    return [name for (name,) in executor.run(_WITH_PARKED)]


def hopeless(executor: Executor, limit: int) -> list[str]:
    """The keys of todos that come after one which will never be done."""
    return [key for (key,) in executor.run(_HOPELESS, limit=limit)]


def predecessors(executor: Executor, keys: list[str]) -> list[Predecessor]:
    """In the order of `keys`, without those that no todo has."""
    found = {row[0]: Predecessor(*row) for row in executor.run(_PREDECESSORS, keys=keys)}
    return [found[key] for key in keys if key in found]
