"""Redis is flushed, workers are killed and queues are purged, and each run still ends truly."""

import json
from functools import partial

import pytest

from support.commands import Commands
from support.todos import await_review
from support.waiting import PATIENCE, eventually


@pytest.fixture
def exports(sandbox):
    sandbox.env["ONCEPROOF_LEASE_TTL"] = "1.5"
    return sandbox.load("apps.exports")


def calls(exports, key):
    roles = ("planner", "worker", "indexer", "verifier")
    return {role: count for role in roles if (count := exports.ledger.count(f"{role}:{key}"))}


def test_a_flush_during_any_step_repeats_no_step(sandbox, exports):
    sandbox.worker("apps.exports", pool="threads", concurrency=2)
    for role in ("worker", "indexer", "verifier"):
        with exports.ledger.hold(f"{role}:{role}") as gate:
            exports.once.todos.add("Export", pipeline="pair", key=role)
            gate.wait_for_arrival()
            sandbox.redis.flushdb()
        assert exports.once.todos.wait(role, PATIENCE).state == "done"
        assert calls(exports, role) == {"worker": 1, "indexer": 1, "verifier": 1}


@pytest.mark.parametrize("loss", ["flush", "eviction"])
def test_a_message_lost_between_any_two_steps_is_sent_again(sandbox, exports, loss):
    """Nobody consumes the queue except for one message at a time, whose follower is then lost."""
    once = exports.once
    let_through = set()

    def others():
        """Passes on the messages of the steps so far, and names the rest."""
        names = set()
        for message in sandbox.redis.lrange("elsewhere", 0, -1):
            names.add(name := json.loads(message)["headers"]["task"])
            if name in let_through and sandbox.redis.lrem("elsewhere", 1, message):
                sandbox.redis.lpush("nothing", message)
        return names - let_through

    def has_run(key):
        others()
        return (operation := once.operations.get(key)) and operation.state == "succeeded"

    sandbox.worker("apps.exports", args=["-Q", "nothing"])
    run = once.todos.add("Export", pipeline="elsewhere", key="k").runs[0]
    for step in ("prepare", "worker", "verifier", "validator"):
        name = "onceproof.worker.at_most_once" if step == "worker" else f"onceproof.{step}"
        eventually(others, f"the message for {step}")
        sandbox.redis.flushdb() if loss == "flush" else sandbox.redis.delete("elsewhere")
        let_through.add(name)
        eventually(partial(has_run, f"run:{run.id}:1:{step}"), f"{step} to be sent again")
    assert once.todos.get("k").state == "done"
    assert calls(exports, "k") == {"worker": 1, "verifier": 1}


def test_a_killed_host_leaves_a_worker_unknown_and_a_verifier_run_again(sandbox, exports):
    doomed = sandbox.worker("apps.exports", pool="threads", concurrency=2)
    hold = exports.ledger.hold
    with hold("worker:a", first=1) as working, hold("verifier:b", first=1) as verifying:
        for key in "ab":
            exports.once.todos.add("Export", pipeline="export", key=key)
        working.wait_for_arrival()
        verifying.wait_for_arrival()
        doomed.kill()
    sandbox.worker("apps.exports")
    assert [exports.once.todos.wait(key, PATIENCE).state for key in "ab"] == ["failed", "done"]
    assert calls(exports, "a") == {"worker": 1}
    assert calls(exports, "b") == {"worker": 1, "verifier": 2}


def test_a_plan_outlasts_every_worker_and_redis(sandbox, exports):
    once, first = exports.once, sandbox.worker("apps.exports")
    once.todos.add("Export", pipeline="planned-export", key="k")
    review, tokens = await_review(once, "k"), once.reviews.tokens("k", 1)
    first.kill()
    sandbox.redis.flushdb()
    sandbox.worker("apps.exports")
    assert once.reviews.get("k") == review

    once.reviews.decide(tokens.approve, by="reviewer")
    assert once.todos.wait("k", PATIENCE).state == "done"
    assert calls(exports, "k") == {"planner": 1, "worker": 1, "verifier": 1}
    assert [event.type for event in once.events.list(key="k")].count("review.open") == 1


def test_a_sender_needs_no_pipeline_and_a_run_waits_for_a_worker_that_has_it(sandbox, exports):
    sender = sandbox.load("apps.repairs").once
    ignorant = sandbox.worker("apps.repairs")
    sender.todos.add("Export", pipeline="elsewhere", key="k")
    ignorant.wait_for_log("has no pipeline 'elsewhere'")
    assert sender.todos.get("k").state == "running"

    inspection = sender._runtime.pipelines.inspection
    eventually(lambda: inspection.holdup("k").was_turned_away, "word from the worker")
    assert "has no pipeline 'elsewhere'; it defines none." in inspection.holdup("k").cause

    with exports.ledger.hold("worker:k") as gate:
        sandbox.worker("apps.exports", args=["-Q", "elsewhere"])
        gate.wait_for_arrival()
        assert sandbox.sql("SELECT turned_away FROM {schema}.runs") == [(None,)]
        with pytest.raises(TimeoutError, match=r"Nothing was changed\.$"):
            sender.todos.wait("k", 0)
    assert sender.todos.wait("k", PATIENCE).state == "done"


def test_a_mistyped_pipeline_is_named_wherever_a_person_looks(sandbox, exports):
    web = sandbox.load("apps.repairs")
    run = Commands(web)
    web.once.todos.add("Export", pipeline="exprot", key="k")
    with pytest.raises(TimeoutError, match=r"No worker has begun it\. .* defines 'exprot'"):
        web.once.todos.wait("k", 0)

    worker = sandbox.worker("apps.exports")
    cause = f"The worker {worker.hostname} has no pipeline 'exprot'; did you mean 'export'?"
    eventually(lambda: cause in run("todos show k").stdout, "word from the worker")
    with pytest.raises(TimeoutError) as timeout:
        web.once.todos.wait("k", 0)
    followed = run("todos start k --wait --timeout 0.5", status=1).stderr
    # Too short for an answer, as from a solo worker that is busy.
    doctor = "doctor --ignore durability --timeout 0.001"
    *_, finding = run.json(doctor, status=1)["checks"]
    assert (finding["check"], finding["level"]) == ("pipelines", "problem")
    for said in (run("todos show k").stdout, str(timeout.value), followed, str(finding)):
        assert said.count(cause) == 1
        assert "cancel the todo and add it again" in said

    run.paste(finding["fix"].partition("To cancel: ")[2])
    assert web.once.todos.get("k").state == "cancelled"
    eventually(lambda: run.json("status")["relay"]["live"], "a relay")
    assert "exprot" not in run(doctor).stdout


def test_a_pipeline_runs_without_a_result_backend(sandbox):
    del sandbox.env["CELERY_RESULT_BACKEND"]
    once = sandbox.load("apps.exports").once
    sandbox.worker("apps.exports")
    once.todos.add("Export", pipeline="pair", key="k")
    assert once.todos.wait("k", PATIENCE).state == "done"
