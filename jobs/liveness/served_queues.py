"""A sweeper's chore: says in Postgres which queues this worker consumes."""

import time
from collections.abc import Callable

from ...models.liveness import served_queues
from ...models.postgres.database import Database
from ..base.sweeper import Chore


def announcing(
    database: Database, worker: str, queues: Callable[[], set[str]], ttl: float
) -> Chore:
    """It looks often, and writes only when they have changed, or every half `lease_ttl`."""
    said: set[str] = set()
    again_at = 0.0

    def run_once() -> None:
        nonlocal said, again_at
        now = queues()
        if now != said:
            served_queues.forget_old(database)
        if now and (now != said or time.monotonic() >= again_at):
            served_queues.announce(database, worker, now)
            again_at = time.monotonic() + ttl / 2
        said = now

    return Chore("served queues", min(ttl / 4, 1.0), run_once)
