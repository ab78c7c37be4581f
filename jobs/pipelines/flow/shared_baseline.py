"""Runs one baseline for each base commit and set-up. The other runs wait for it, and copy it."""

import hashlib
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial

from ....models.pipelines import baselines
from ....models.pipelines.baselines import Owner
from ....models.postgres.database import Database
from ...base.persistence import persistently
from ..evidence import Findings
from ..runner import Order, Stopped
from ..storage import load_findings

_LONGEST_PAUSE = 0.5


def shared_baseline(
    database: Database,
    set_up: str,
    order: Order,
    me: Owner,
    not_before: datetime | None,
    run: Callable[[Order], Findings],
) -> Findings:
    key = hashlib.sha256(f"{set_up} {order.pinned_base}".encode()).hexdigest()
    pause, step = 0.02, f"The baseline of run {me.run_id}"
    while True:
        seen = persistently(partial(baselines.read, database, key), step)
        if seen and seen.owner == me:
            return run(order)
        if seen and seen.evidence and (not_before is None or seen.begun_at >= not_before):
            found = load_findings(seen.evidence.findings)
            if _is_sound(found):
                order.log(f"The baseline of run {seen.owner.run_id} serves for this one too.\n")
                return found
        if seen is None or seen.evidence or not seen.is_running:
            persistently(partial(baselines.take, database, key, seen, me), step)
            continue
        if order.should_stop():
            raise Stopped
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _is_sound(found: Findings) -> bool:
    has_results = bool(found.trials) and all(
        trial.problem is None and trial.exit_status is not None for trial in found.trials
    )
    return found.succeeded and has_results
