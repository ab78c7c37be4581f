"""Where the message of a waiting operation is."""

from typing import NamedTuple

from ..liveness.served_queues import SERVED
from ..postgres.statement import Executor, Statement, after, opaque


class Whereabouts(NamedTuple):
    state: str
    queue: str | None
    gate: str | None
    error: str | None
    seat_holder: str | None  # under its concurrency key
    is_debounced: bool
    is_unserved: bool  # its queue


_OF_KEYS = Statement(f"""
    SELECT o.key, m.state, m.queue, m.gate, m.error, (
        SELECT key FROM {{schema}}.operations r
        WHERE r.lane = o.lane AND slot IS NOT NULL ORDER BY slot LIMIT 1
    ), coalesce(starts_with(o.key, o.plain_key || '@'), false), coalesce(
        m.created_at < {after("-%(silence)s::float8")} AND m.queue NOT IN ({SERVED}), false
    )
    FROM {{schema}}.operations o, LATERAL (
        SELECT * FROM {{schema}}.outbox
        WHERE key = o.key AND task_id = o.task_id COLLATE "C" LIMIT 1
    ) m WHERE o.key = ANY({opaque("keys", "text[]")})
""")


def of(executor: Executor, keys: list[str], silence: float) -> dict[str, Whereabouts]:
    """A queue is unserved if no worker has spoken for it in `silence` seconds."""
    rows = executor.run(_OF_KEYS, keys=keys, silence=silence)
    return {row[0]: Whereabouts(*row[1:]) for row in rows}
