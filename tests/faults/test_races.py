"""Duplicates, cancels and lost replies that arrive at the worst moment."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery.exceptions import TimeoutError as ResultTimeoutError

from onceproof import OutcomeUnknown
from support.waiting import eventually


@pytest.fixture(scope="module")
def scene(module_scene):
    module_scene.pool = module_scene.worker("prefork", 3)
    return module_scene


def test_lost_reply_of_the_provider_is_unknown_or_asked_with_the_same_key(scene):
    scene.delay("unanswered", "no reply").ends("outcome_unknown", [1])
    scene.delay("unanswered_idempotent", "no reply, with a key").ends("succeeded", [1, 2])


@pytest.mark.parametrize("point", ["leased", "applied", "recorded", "stored"])
def test_duplicate_that_arrives_as_the_first_attempt_ends_is_woken(scene, point):
    key = f"ending:{point}"
    with scene.hold(point, key) as gate:
        first = scene.enqueue("at_most_once", key)
        gate.wait_for_arrival()
        duplicate = scene.delay("at_most_once", key)
        eventually(lambda: duplicate.message == "parked" or duplicate.celery_state == "SUCCESS")
    for call in (first, duplicate):
        call.ends("succeeded", [1])


def test_duplicate_that_is_parked_while_the_receipt_is_being_committed_is_woken(scene):
    with scene.hold("uncommitted", "committing") as gate:
        first = scene.enqueue("transactional", "committing")
        gate.wait_for_arrival()
        duplicate = scene.direct("transactional", "committing")
        blocked = """SELECT 1 FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event_type = 'Lock'"""
        eventually(lambda: scene.sandbox.sql(blocked), "the duplicate to wait for the row")
    for call in (first, duplicate):
        call.ends("succeeded", [1])


@pytest.mark.parametrize("sender", ["enqueue", "direct"])
@pytest.mark.parametrize("point", ["leased", "applied"])
def test_duplicate_is_woken_though_the_first_attempt_dies(scene, sender, point):
    key = f"dying:{sender}:{point}"
    gate = scene.hold(point, key)
    first = getattr(scene, sender)("transactional", key)
    pid = gate.wait_for_arrival()
    duplicate = scene.delay("transactional", key)
    eventually(lambda: duplicate.message)
    os.kill(pid, signal.SIGKILL)
    for call in (duplicate, first):
        call.ends("succeeded", [1 if point == "leased" else 2])


def test_duplicate_is_woken_though_the_ending_never_woke_it(scene):
    with scene.hold("applied", "unwoken") as gate:
        first = scene.enqueue("at_most_once", "unwoken")
        gate.wait_for_arrival()
        duplicate = scene.delay("at_most_once", "unwoken")
        duplicate.wait_for_message("parked")
        scene.sandbox.sql(
            "UPDATE {schema}.operations SET has_waiters = false WHERE key = 'unwoken'"
        )
    for call in (first, duplicate):
        call.ends("succeeded", [1])


@pytest.mark.parametrize("task", ["at_most_once", "transactional"])
@pytest.mark.parametrize("point", ["leased", "claimed", "applied", "recorded"])
def test_cancel_wins_only_before_the_claim(scene, task, point):
    key = f"cancel:{task}:{point}"
    with scene.hold(point, key) as gate:
        call = scene.enqueue(task, key)
        gate.wait_for_arrival()
        answer = scene.once.operations.cancel(key)
    assert (answer.state == "cancelled") == (point == "leased")
    call.ends(*(("cancelled", []) if point == "leased" else ("succeeded", [1])))


@pytest.mark.parametrize(
    ("task", "ending"),
    [("idempotent", ("outcome_unknown", [1])), ("transactional", ("cancelled", []))],
)
def test_cancelled_attempt_that_dies_is_not_run_again(scene, task, ending):
    gate = scene.hold("applied", f"cancel and die:{task}")
    call = scene.enqueue(task, f"cancel and die:{task}")
    pid = gate.wait_for_arrival()
    scene.once.operations.cancel(call.key)
    os.kill(pid, signal.SIGKILL)
    call.ends(*ending)


def test_cancels_that_race_a_backlog_never_hide_an_effect(scene):
    keys = [f"racing:{number}" for number in range(60)]
    calls = scene.enqueue_batch("at_most_once", keys)
    scene.ledger.wait_for(keys[0])
    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(scene.once.operations.cancel, keys))
    for call, answer in zip(calls, answers, strict=True):
        call.ends(*(("cancelled", []) if answer.state == "cancelled" else ("succeeded", [1])))


def test_caller_that_gives_up_waiting_and_sends_again_causes_one_effect(scene):
    with scene.hold("after", "impatient") as gate:
        first = scene.delay("at_most_once", "impatient")
        gate.wait_for_arrival()
        with pytest.raises(ResultTimeoutError):
            scene.app.AsyncResult(first.task_id).get(timeout=0.1)
        with pytest.raises(TimeoutError):
            scene.once.operations.wait("impatient", timeout=0.1)
        again = [scene.delay("at_most_once", "impatient"), scene.enqueue("at_most_once", first.key)]
    for call in (first, *again):
        call.ends("succeeded", [1])


def test_retry_that_is_due_inside_key_window_but_claimed_after_it_makes_no_call(scene):
    gate = scene.hold("applied", "window")
    call = scene.enqueue("short_window", "window")
    pid = gate.wait_for_arrival()
    with scene.hold("leased", "window") as retry:
        os.kill(pid, signal.SIGKILL)
        retry.wait_for_arrival()
        assert call.operation.state == "pending"
        scene.sandbox.sql(
            """UPDATE {schema}.operations SET window_from = window_from - interval '600 s'
            WHERE key = 'window'"""
        )
    call.ends("outcome_unknown", [1])
    assert "key_window" in call.operation.error


@pytest.mark.parametrize("point", ["leased", "applied", "recorded"])
def test_message_of_a_dead_child_comes_back_from_the_broker_or_the_outbox_not_both(scene, point):
    gate = scene.hold(point, f"one copy:{point}")
    call = scene.delay("transactional", f"one copy:{point}")
    os.kill(gate.wait_for_arrival(), signal.SIGKILL)
    call.ends("succeeded", [2 if point == "applied" else 1])
    scene.enqueue("at_most_once", f"behind {call.key}").ends("succeeded", [1])
    assert call.followers == 1


@pytest.mark.parametrize("point", ["recorded", "stored"])
def test_copy_that_arrives_while_a_message_is_answered_sends_no_second_follower(scene, point):
    with scene.hold(point, f"two copies:{point}") as gate:
        call = scene.enqueue("at_most_once", f"two copies:{point}")
        gate.wait_for_arrival()
        scene.sandbox.redis.persist(scene.lease_name(call.key))  # however long the gate is held
        scene.sandbox.sql("UPDATE {schema}.outbox SET state = 'due' WHERE key = %s", [call.key])
        call.wait_for_message(None)  # the copy has answered
    call.ends("succeeded", [1])
    scene.enqueue("at_most_once", f"behind {call.key}").ends("succeeded", [1])
    assert call.followers == 1


def test_job_that_kills_every_process_runs_out_of_retries(scene):
    scene.delay("poison", "poison").ends("outcome_unknown", [1, 2, 3])


def test_reconcile_that_is_killed_is_asked_again(scene):
    applied, asking = scene.hold("applied", "asked"), scene.hold("asking", "asked")
    call = scene.delay("reconciled", "asked")
    for gate in (applied, asking):
        os.kill(gate.wait_for_arrival(), signal.SIGKILL)
    call.ends("succeeded", [1])


def test_reconcile_that_is_killed_after_its_hour_leaves_no_caller_waiting(scene):
    applied, asking = scene.hold("applied", "in vain"), scene.ledger.hold("asking in vain")
    call = scene.delay("reconciled", "in vain")
    os.kill(applied.wait_for_arrival(), signal.SIGKILL)
    pid = asking.wait_for_arrival()
    scene.sandbox.sql(
        """UPDATE {schema}.operations SET unknown_since = unknown_since - interval '2 hours'
        WHERE key = 'in vain'"""
    )
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(OutcomeUnknown):
        call.get()


def test_hook_that_kills_its_process_is_not_called_again(scene):
    call = scene.delay("poison_hook", "hook")
    assert call.get() == "receipt for hook"
    call.wait_for_message(None)
    assert (call.effects, scene.ledger.count("hook hook")) == ([1], 1)
