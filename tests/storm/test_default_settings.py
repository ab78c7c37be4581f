"""A small storm on what users get without setting anything: lease_ttl, prefork, gossip and all."""

import pytest

from storm.chaos.kinds import KINDS
from storm.chaos.loopback import Loopback
from storm.chaos.run import run_storm
from storm.chaos.timing import DEFAULTS

pytestmark = pytest.mark.timeout(600)  # a starved machine stretches a storm

# Those from which the defaults recover at once. A whole worker's death takes two lease_ttl, and a
# pause three, so `./dev chaos --defaults` has those.
FAULTS = ("kill pool process", "drop Postgres connections", "stop worker", "read-only spell")
# Nothing is frozen here, so the tasks need not wait a minute to believe their reconcile.
TIMING = DEFAULTS._replace(settle_time=2, pace=0.7)
# A call that fits only one release waits up to lease_ttl each time that it meets the other.
FITTING = {
    task: kind for task, kind in KINDS.items() if task not in ("new_parameter", "renamed_parameter")
}


class TwoStockWorkers(Loopback):
    fault_shares = dict.fromkeys(FAULTS, 1)

    def posts(self, sandbox, standby):
        return super().posts(sandbox, standby)[:2]


def test_every_promise_holds_on_default_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("storm.chaos.plan.KINDS", FITTING)
    size = {"operations": 200, "faults": len(FAULTS), "seconds": 3}
    place = TwoStockWorkers(all_stock=True)
    outcome = run_storm(place, tmp_path, seed=1, patience=120, timing=TIMING, **size)
    assert outcome.promises_held, str(outcome)
    assert set(outcome.faults) == set(FAULTS)
    assert {job.task for job in outcome.facts.jobs} == set(FITTING)
