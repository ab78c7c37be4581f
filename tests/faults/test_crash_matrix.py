"""SIGKILL at each point from the lease to the stored result, for each effect, wait and undo.

Each way of dying is played once, for all cells together. Each cell is then a test.
"""

import os
import signal
from typing import NamedTuple

import pytest

from onceproof import NotApplied, OperationFailed, OutcomeUnknown
from support.scene import Scene
from support.waiting import PATIENCE, eventually

DONE, UNKNOWN, ABORTED = "succeeded", "outcome_unknown", "aborted"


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
# The second of three members is at the point. An idempotent one's receipt claims the third,
# unless the pack has run out of time.
ONCE = object()
BATCHES = {
    ("idempotent_batch", "claimed"): ([1], [2], [1]),
    ("idempotent_batch", "applied"): ([1], [1, 2], [1]),
    ("idempotent_batch", "recorded"): ([1], [1], ONCE),
    ("idempotent_batch", "stored"): ([1], [1], ONCE),
    ("transactional_batch", "claimed"): ([1], [2], [1]),
    ("transactional_batch", "uncommitted"): ([1], [2], [1]),
    ("transactional_batch", "recorded"): ([1], [1], [1]),
    ("transactional_batch", "stored"): ([1], [1], [1]),
}

# For each workflow, the effects of a run without a crash, in order.
UNDOS = ("at_most_once#undo", "transactional#undo", "idempotent#undo")
WORKFLOWS = {
    "waits": ("retried", "at_most_once"),
    "fails": ("idempotent", "transactional", "at_most_once", *UNDOS),
    "cancelled": ("idempotent", "transactional", *UNDOS[1:]),
    "awaits": ("idempotent", "at_most_once", "at_most_once#undo", "idempotent#undo"),
}
IN_WORKFLOWS = [
    Cell("waits", "claimed", DONE, [2], "retried"),
    Cell("waits", "recorded", DONE, [1, 2], "retried"),
    *untouched("waits", "recorded", "waiting", "signalled", "sleeping", "awake"),
    Cell("fails", "recorded", ABORTED, [1]),  # undoing has just begun
    Cell("fails", "claimed", UNKNOWN, [], "at_most_once#undo"),
    Cell("fails", "applied", UNKNOWN, [1], "at_most_once#undo"),
    Cell("fails", "recorded", ABORTED, [1], "at_most_once#undo"),
    Cell("fails", "uncommitted", ABORTED, [2], "transactional#undo"),
    Cell("fails", "claimed", ABORTED, [2], "idempotent#undo"),
    Cell("fails", "applied", ABORTED, [1, 2], "idempotent#undo"),
    Cell("fails", "recorded", ABORTED, [1], "idempotent#undo"),
    Cell("cancelled", "uncommitted", ABORTED, [], "transactional"),
    Cell("cancelled", "recorded", ABORTED, [1], "transactional"),
    Cell("cancelled", "claimed", ABORTED, [2], "transactional#undo"),
    Cell("awaits", "applied", ABORTED, [1, 2], "idempotent"),
    Cell("awaits", "applied", UNKNOWN, [1], "at_most_once"),
    Cell("awaits", "timed out", ABORTED, [1]),
    Cell("awaits", "applied", UNKNOWN, [1], "at_most_once#undo"),
    Cell("awaits", "applied", ABORTED, [1, 2], "idempotent#undo"),
]


def senders(cell):
    """A step's claim is the same however its parent was sent."""
    return ("enqueue",) if cell.step or cell.task == "reconciled" else ("enqueue", "direct")


class Crash:
    def __init__(self, scene):
        self.scene = scene
        self.calls = {}

    def begin_all(self):
        gates = [self.begin_batch(task, point) for task, point in BATCHES]
        gates += [self.begin("enqueue", cell) for cell in IN_WORKFLOWS]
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
    doomed = crash.scene.worker("threads", 130, env={"ONCEPROOF_LEASE_TTL": 600})
    for gate in crash.begin_all():
        gate.wait_for_arrival()
    # A follower is a plain task, so one that died with the worker would not come back in time.
    for (_, cell), call in crash.calls.items():
        if cell.endswith("-stored"):
            crash.scene.ledger.wait_for(f"followed {call.key}")
    # The last member of each pack is handed back meanwhile, and must not be caught in mid-run.
    for batch, (*_, last) in BATCHES.items():
        if last is not ONCE:
            crash.calls[batch][-1].wait_for_message(None)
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


@pytest.mark.parametrize("cell", IN_WORKFLOWS, ids=str)
def test_killed_workflow_makes_each_step_and_each_undo_once(crash, cell):
    scene, call = crash.scene, crash.calls["enqueue", str(cell)]
    names = WORKFLOWS[cell.task]
    due = {name: [1, 2] if name == "retried" else [1] for name in names}
    if cell.step:
        due[cell.step] = cell.effects

    def made():
        every = {*WORKFLOWS["fails"], "retried"}
        return {name: its for name in every if (its := scene.effects(f"{call.key}#{name}"))}

    if cell.state == DONE:
        call.ends(DONE, [])
    elif cell.state == UNKNOWN:
        with pytest.raises(OutcomeUnknown):
            call.get()
        so_far = names[: names.index(cell.step) + 1]
        assert made() == {name: due[name] for name in so_far if due[name]}
        step = scene.once.operations.get(f"{call.key}#{cell.step}")
        scene.once.operations.resolve(step, "applied" if cell.effects else "run_again", "on-call")
        due[cell.step] = cell.effects or [2]
        call.wait_for_state(ABORTED)
    else:
        with pytest.raises(OperationFailed if cell.task == "cancelled" else NotApplied):
            call.get()
        assert call.operation.state == ABORTED
    assert made() == {name: its for name, its in due.items() if due[name.removesuffix("#undo")]}
    calls = [entry["name"].removeprefix(f"{call.key}#") for entry in scene.ledger.entries()]
    in_order = list(dict.fromkeys(name for name in calls if name in names))
    assert in_order == [name for name in names if not name.startswith("transactional")]


@pytest.mark.parametrize(("task", "point"), BATCHES)
def test_killed_pack_loses_no_member_and_repeats_no_finished_one(crash, task, point):
    for call, effects in zip(crash.calls[task, point], BATCHES[task, point], strict=True):
        if effects is ONCE:
            attempt = crash.scene.once.operations.wait(call.key, PATIENCE).attempt
            assert attempt in (1, 2)
        call.ends(DONE, [attempt] if effects is ONCE else effects)
