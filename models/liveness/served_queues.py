"""Which queues have a worker. Each worker leaves word among the `turns`, also while it is busy."""

from ..postgres.statement import NEED_NOT_BE_DURABLE, NOW, Executor, Statement, after

_PREFIX = "queue:"

# In one order everywhere, so that two workers cannot deadlock.
_ANNOUNCE = Statement(f"""
    INSERT INTO {{schema}}.turns
    SELECT '{_PREFIX}' || name, %(worker)s::text, {NOW} FROM unnest(%(queues)s::text[]) name
    ORDER BY name
    ON CONFLICT (chore) DO UPDATE SET worker = excluded.worker, taken_at = excluded.taken_at
    RETURNING {NEED_NOT_BE_DURABLE}
""")
_FORGET_OLD = Statement(f"""
    DELETE FROM {{schema}}.turns WHERE chore IN (
        SELECT chore FROM {{schema}}.turns
        WHERE starts_with(chore, '{_PREFIX}') AND taken_at < {NOW} - interval '7 days'
        FOR UPDATE SKIP LOCKED
    )
""")
SERVED = f"""
    SELECT substr(chore, {len(_PREFIX) + 1}) FROM {{schema}}.turns
    WHERE starts_with(chore, '{_PREFIX}') AND taken_at > {after("-%(silence)s::float8")}
"""
SERVED_BY = f"""
    SELECT substr(chore, {len(_PREFIX) + 1}) FROM {{schema}}.turns
    WHERE starts_with(chore, '{_PREFIX}') AND worker = %(worker)s::text
"""
_SERVED = Statement(SERVED)


def announce(executor: Executor, worker: str, queues: set[str]) -> None:
    executor.run(_ANNOUNCE, worker=worker, queues=list(queues))


def forget_old(executor: Executor) -> None:
    """A queue may be named after a host that never comes back."""
    executor.run(_FORGET_OLD)


def served(executor: Executor, silence: float) -> set[str]:
    """Those that a worker has consumed within the last `silence` seconds."""
    return {queue for (queue,) in executor.run(_SERVED, silence=silence)}
