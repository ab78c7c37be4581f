"""An attempt that stands still is given up, and must do no harm when it wakes."""

import os
import signal
from contextlib import contextmanager

import pytest

from support.waiting import eventually


@pytest.fixture(scope="module")
def scene(module_scene):
    start = module_scene.worker
    module_scene.green = start("gevent", 2, args=["-Q", "gevent"], wait=False)
    module_scene.pool = start("prefork", 3)
    module_scene.green.wait_ready()
    os.mkfifo(module_scene.ledger.folder / "pipe")
    return module_scene


@contextmanager
def frozen(gate):
    pid = gate.wait_for_arrival()
    os.kill(pid, signal.SIGSTOP)
    gate.release()
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_woken_attempt_can_neither_commit_nor_release_the_lease_of_its_heir(scene):
    first = scene.hold("before", "fenced")
    call = scene.enqueue("transactional", "fenced")
    with frozen(first):
        second = scene.hold("claimed", "fenced")
        second.wait_for_arrival()
        lease = scene.sandbox.redis.get(scene.lease_name("fenced"))
    scene.pool.wait_for_log(f"{call.task_id}] ignored")
    assert lease
    assert scene.sandbox.redis.get(scene.lease_name("fenced")) == lease
    assert (call.operation.state, call.effects) == ("running", [])
    second.release()
    call.ends("succeeded", [2])


def test_woken_attempt_starts_no_further_step(scene):
    gate = scene.hold("recorded", "stepping#idempotent")
    call = scene.enqueue("steps", "stepping")
    with frozen(gate):
        last_step = scene.hold("recorded", "stepping#transactional")
        last_step.wait_for_arrival()
    scene.pool.wait_for_log(f"{call.task_id}] ignored")
    assert scene.effects("stepping#at_most_once") == []
    last_step.release()
    call.ends("succeeded", [])
    for step in ("idempotent", "transactional", "at_most_once"):
        assert scene.effects(f"stepping#{step}") == [1]


def test_late_success_settles_an_unknown_that_nobody_has_taken_over(scene):
    gate = scene.hold("after", "late")
    call = scene.enqueue("at_most_once", "late")
    with frozen(gate):
        call.ends("outcome_unknown", [1])
    eventually(lambda: call.celery_state == "SUCCESS")
    call.ends("succeeded", [1])
    assert scene.events("late") == ["pending", "running", "outcome_unknown", "succeeded"]


def test_not_applied_can_race_a_frozen_attempt_and_then_raises_the_alarm(scene):
    """The limit that no design removes: the effect IS applied twice, and the log says so."""
    gate = scene.hold("before", "raced")
    call = scene.enqueue("reconciled", "raced")
    with frozen(gate):
        call.ends("succeeded", [2])
        settled = call.operation
    eventually(lambda: "late_result" in scene.events("raced"))
    [alarm] = [e for e in scene.once.events.list(key="raced") if e.type == "operation.late_result"]
    assert alarm.data["attempt"] == 1
    assert call.effects == [1, 2]
    assert call.operation == settled
    assert "Check whether its effect was applied twice" in scene.pool.output()


def test_failure_that_comes_after_the_success_reopens_nothing(scene):
    gate = scene.hold("after", "one ending")
    call = scene.enqueue("unanswered_idempotent", "one ending")
    with frozen(gate):
        call.ends("succeeded", [1, 2])
        settled = call.operation
    scene.pool.wait_for_log(f"{call.task_id}] ignored")
    assert call.operation == settled
    assert scene.events(call.key) == ["pending", "running", "pending", "running", "succeeded"]
    assert (call.celery_state, call.followers) == ("SUCCESS", 1)


def test_task_that_holds_the_gil_keeps_its_lease_under_prefork(scene):
    call = scene.enqueue("greedy", "greedy")
    scene.ledger.wait_for("holding greedy")
    scene.wait_for_searches(5)
    assert scene.sandbox.redis.delete(scene.lease_name("greedy")), "its lease has lapsed"
    scene.wait_for_searches(6)
    (scene.ledger.folder / "pipe").write_text("x")
    call.ends("succeeded", [1])
    assert scene.events("greedy") == ["pending", "running", "succeeded"]


def test_call_that_blocks_every_greenlet_is_not_taken_for_a_death(scene):
    call = scene.enqueue("blocking", "blocking", queue="gevent")
    scene.ledger.wait_for("holding blocking")
    scene.wait_for_searches(9)
    (scene.ledger.folder / "pipe").write_text("x")
    call.ends("succeeded", [1])
    assert scene.events("blocking") == ["pending", "running", "succeeded"]


def test_whole_worker_that_wakes_from_a_freeze_cannot_commit(scene):
    with scene.hold("before", "sleeper") as gate:
        call = scene.enqueue("transactional", "sleeper", queue="gevent")
        gate.wait_for_arrival()
        scene.green.freeze()
    scene.app.control.add_consumer("gevent", destination=[scene.pool.hostname])
    call.ends("succeeded", [2])
    scene.green.thaw()
    scene.green.wait_for_log(f"{call.task_id}] ignored")
    assert call.effects == [2]
