"""SIGKILL at each point from the lease to the stored result, for each effect kind.

Each way of dying is played once, for all cells together. Each cell is then a test.
"""

import os
import signal
from typing import NamedTuple

import pytest

from support.scene import Scene
from support.waiting import eventually

DONE, UNKNOWN = "succeeded", "outcome_unknown"


class Cell(NamedTuple):
    task: str
    point: str
    state: str
    effects: list[int]  # the attempts that applied it
    step: str | None = None

    def __str__(self):
        return "-".join(filter(None, (self.task, self.step, self.point)))


def untouched(task, *points):
    return [Cell(task, point, DONE, [1]) for point in points]


AROUND_THE_ATTEMPT = ("leased", "recorded", "stored")
SINGLES = [
    *untouched("at_most_once", *AROUND_THE_ATTEMPT),
    Cell("at_most_once", "claimed", UNKNOWN, []),
    Cell("at_most_once", "applied", UNKNOWN, [1]),
    Cell("reconciled", "claimed", DONE, [2]),
    Cell("reconciled", "applied", DONE, [1]),
    *untouched("idempotent", *AROUND_THE_ATTEMPT),
    Cell("idempotent", "claimed", DONE, [2]),
    Cell("idempotent", "applied", DONE, [1, 2]),
    *untouched("transactional", *AROUND_THE_ATTEMPT),
    Cell("transactional", "claimed", DONE, [2]),
    Cell("transactional", "applied", DONE, [2]),
    Cell("transactional", "uncommitted", DONE, [2]),
    *untouched("steps", *AROUND_THE_ATTEMPT, "claimed", "applied"),
    Cell("steps", "claimed", DONE, [2], "idempotent"),
    Cell("steps", "applied", DONE, [1, 2], "idempotent"),
    Cell("steps", "recorded", DONE, [1], "idempotent"),
    Cell("steps", "claimed", DONE, [2], "transactional"),
    Cell("steps", "uncommitted", DONE, [2], "transactional"),
    Cell("steps", "recorded", DONE, [1], "transactional"),
    Cell("steps", "claimed", UNKNOWN, [], "at_most_once"),
    Cell("steps", "applied", UNKNOWN, [1], "at_most_once"),
    Cell("steps", "recorded", DONE, [1], "at_most_once"),
]
# The second of three members is at the point. The members of an idempotent batch share a receipt.
BATCHES = {
    ("idempotent_batch", "claimed"): ([1, 2], [2], [2]),
    ("idempotent_batch", "applied"): ([1, 2], [1, 2], [2]),
    ("idempotent_batch", "recorded"): ([1], [1], [1]),
    ("idempotent_batch", "stored"): ([1], [1], [1]),
    ("transactional_batch", "claimed"): ([1], [2], [2]),
    ("transactional_batch", "uncommitted"): ([1], [2], [2]),
    ("transactional_batch", "recorded"): ([1], [1], [2]),
    ("transactional_batch", "stored"): ([1], [1], [2]),
}


def senders(cell):
    """A step's claim is the same however its parent was sent."""
    return ("enqueue",) if cell.step or cell.task == "reconciled" else ("enqueue", "direct")


class Crash:
    def __init__(self, scene):
        self.scene = scene
        self.calls = {}

    def begin_all(self):
        gates = [self.begin_batch(task, point) for task, point in BATCHES]
        return gates + [self.begin(sender, cell) for cell in SINGLES for sender in senders(cell)]

    def begin(self, sender, cell):
        key = f"{sender}:{cell}"
        gate = self.scene.hold(cell.point, f"{key}#{cell.step}" if cell.step else key)
        self.calls[sender, str(cell)] = getattr(self.scene, sender)(cell.task, key)
        return gate

    def begin_batch(self, task, point):
        keys = [f"{task}-{point}:{member}" for member in range(3)]
        gate = self.scene.hold(point, keys[1])
        self.calls[task, point] = self.scene.enqueue_batch(task, keys)
        return gate


def kill_pool_children(crash):
    crash.scene.worker("prefork", 4)
    gates = crash.begin_all()

    def kill_arrivals():
        for gate in [gate for gate in gates if gate.arrivals()]:
            os.kill(gate.arrivals()[0], signal.SIGKILL)
            gates.remove(gate)
        return not gates

    eventually(kill_arrivals, "a child at each gate", timeout=240)


def kill_whole_worker(crash):
    # The doomed worker's long lease keeps its own relay from rescuing what is held before a claim.
    doomed = crash.scene.worker("threads", 100, env={"ONCEPROOF_LEASE_TTL": 600})
    for gate in crash.begin_all():
        gate.wait_for_arrival()
    # A follower is a plain task, so one that died with the worker would not come back in time.
    for (_, cell), call in crash.calls.items():
        if cell.endswith("-stored"):
            crash.scene.ledger.wait_for(f"followed {call.key}")
    doomed.kill()
    let_leases_lapse(crash.scene)
    crash.scene.worker("threads", 4)


def let_leases_lapse(scene):
    for lease in scene.sandbox.redis.scan_iter("*:lease:*"):
        scene.sandbox.redis.delete(lease)
    scene.sandbox.sql("UPDATE {schema}.operations SET alive_until = now() WHERE state = 'running'")
    scene.sandbox.sql("DELETE FROM {schema}.heartbeats")
    scene.sandbox.sql("DELETE FROM {schema}.holders")


@pytest.fixture(scope="module", params=["pool child", "whole worker"])
def crash(request, open_sandbox):
    with open_sandbox() as sandbox:
        crash = Crash(Scene(sandbox))
        crash.is_whole_worker = request.param != "pool child"
        if crash.is_whole_worker:
            kill_whole_worker(crash)
        else:
            kill_pool_children(crash)
        yield crash


@pytest.mark.parametrize("cell", SINGLES, ids=str)
def test_killed_attempt_ends_as_its_effect_allows(crash, cell):
    for sender in senders(cell):
        if (sender, cell.point) == ("direct", "leased") and crash.is_whole_worker:
            continue  # not claimed yet, so it comes back only at the broker's visibility timeout
        call = crash.calls[sender, str(cell)]
        call.ends(cell.state, [] if cell.task == "steps" else cell.effects)
        if cell.task == "steps":
            for step in ("idempotent", "transactional", "at_most_once"):
                effects = crash.scene.effects(f"{call.key}#{step}")
                assert effects == (cell.effects if step == cell.step else [1])
        assert crash.scene.events(call.key).count("succeeded") == (cell.state == DONE)


@pytest.mark.parametrize(("task", "point"), BATCHES)
def test_killed_pack_loses_no_member_and_repeats_no_finished_one(crash, task, point):
    for call, effects in zip(crash.calls[task, point], BATCHES[task, point], strict=True):
        call.ends(DONE, effects)
