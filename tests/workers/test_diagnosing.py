"""Someone who knows only an order id can find its operation, and read why it failed or waits."""

import os
import socket

import pytest

from onceproof import NotFound
from support.commands import Commands
from support.waiting import PATIENCE, eventually

APP = "apps.troubled"


@pytest.fixture(scope="module")
def shop(module_sandbox):
    shop = module_sandbox.load(APP)
    module_sandbox.worker(APP, pool="prefork", concurrency=2)
    return shop


@pytest.fixture(scope="module")
def run(shop):
    return Commands(shop)


def ended(shop, *signatures):
    keys = [each.key for each in shop.once.enqueue_many(signatures)]
    return [shop.once.operations.wait(key, PATIENCE) for key in keys][-1]


def endings(shop, key):
    return [(it.number, it.ending) for it in shop.once.operations.attempts(key)]


def heard(shop, task_id, state):
    shop.ledger.wait_for(f"{state} {task_id}")
    return [(it["what"], it["error"]) for it in shop.ledger.entries(f"heard {task_id}")]


def test_an_order_id_leads_to_the_failing_line(shop, run, module_sandbox):
    it = ended(shop, shop.tax.s(58213, ["busy", "bug"], password="hunter2-hunter2"))
    assert [each["key"] for each in run.json("ops search 58213")] == ["tax:58213"]
    assert "tax:58213" in run("ops show 58213", status=1).stderr
    first, second = shop.once.operations.attempts("tax:58213")
    assert [(each.number, each.ending) for each in (first, second)] == [
        (1, "not_applied"),
        (2, "raised"),
    ]
    assert first.started_at <= first.ended_at <= second.started_at <= second.ended_at
    host, pid = second.worker.split(":")
    assert host == socket.gethostname()
    assert int(pid) != os.getpid()
    assert second.error == "ValueError: no rate for [redacted]"
    assert '    raise ValueError(f"no rate for {password}")\n' in second.traceback
    assert second.traceback.splitlines()[1].endswith("in tax")
    shown = run("ops", "show", it.idempotency_key).stdout
    assert "\n      raise ValueError(f" in shown
    assert "raise NotApplied" not in shown
    assert "raise NotApplied" in run("ops show tax:58213 --tracebacks").stdout
    assert run.json("ops", "show", it.task_id)["attempts"][1]["traceback"] == second.traceback
    assert "hunter2" not in str(module_sandbox.sql("SELECT * FROM {schema}.attempt_endings"))


def test_a_plain_success_writes_no_row_and_a_running_attempt_is_listed(shop, module_sandbox):
    with shop.ledger.hold("working tax:1"):
        shop.tax.delay(1, ["ok"])
        [running] = eventually(lambda: shop.once.operations.attempts("tax:1"), "the claim")
        assert (running.ending, running.ended_at) == (None, None)
    shop.once.operations.wait("tax:1", PATIENCE)
    assert endings(shop, "tax:1") == [(1, "succeeded")]
    assert module_sandbox.sql("SELECT FROM {schema}.attempt_endings WHERE key = 'tax:1'") == []
    with pytest.raises(NotFound, match="tax:2"):
        shop.once.operations.attempts("tax:2")


@pytest.mark.parametrize(
    ("line", "limit", "ending", "said"),
    [
        ("die", {}, "lost", "its process died"),
        ("hang", {"time_limit": 3}, "timed_out", "time limit"),
        ("hang", {"soft_time_limit": 3}, "timed_out", "time.sleep(600)"),
    ],
)
def test_attempts_that_are_cut_off_say_how(shop, line, limit, ending, said):
    it = ended(shop, shop.tax.s(f"{line}{list(limit)}", [line]).set(**limit))
    eventually(lambda: endings(shop, it.key) == [(1, ending)], ending)
    [attempt] = shop.once.operations.attempts(it.key)
    assert said in f"{attempt.error} {attempt.traceback}"


def test_each_member_of_a_batch_has_its_own_attempts(shop):
    ended(shop, shop.index.s(1, ["ok"]), shop.index.s(2, ["bug"]), shop.index.s(3, ["ok"]))
    assert [endings(shop, f"index:{n}") for n in (1, 2)] == [[(1, "succeeded")], [(1, "raised")]]
    assert "raise ValueError" in shop.once.operations.attempts("index:2")[0].traceback


def test_errors_that_reconcile_absorbs_are_kept_and_reported_once_without_a_failure(shop):
    result = shop.wire.apply_async((1,), link_error=shop.on_error.s())
    assert result.get(PATIENCE) == "found"
    body, broken, found = shop.once.operations.attempts("wire:1")
    assert [(it.number, it.is_reconcile, it.ending) for it in (body, broken, found)] == [
        (1, False, "raised"),
        (1, True, "raised"),
        (1, True, "applied"),
    ]
    assert "in look_up" in broken.traceback
    shop.ledger.wait_for(f"heard {result.id}", 4)
    assert sorted(heard(shop, result.id, "SUCCESS")) == [
        (what, error) for what in ("log", "task_failure") for error in ("KeyError", "ValueError")
    ]
    assert shop.ledger.count(f"errback {result.id}") == 0


@pytest.mark.parametrize("queue", ["celery", "logging"])
def test_sentry_sees_each_absorbed_error_once(shop, module_sandbox, queue):
    if queue == "logging":
        module_sandbox.worker(APP, args=["-Q", queue], env={"SENTRY_READS_THE_LOG": "1"})
    result = shop.wire.apply_async((queue,), queue=queue)
    assert result.get(PATIENCE) == "found"
    shop.ledger.wait_for(f"sentry {result.id}", 2)
    seen = [it["errors"] for it in shop.ledger.entries(f"sentry {result.id}")]
    assert sorted(seen) == [["KeyError"], ["ValueError"]]


def test_an_error_that_celery_gets_is_not_reported_twice(shop):
    result = shop.index.apply_async((9, ["bug"]))
    assert heard(shop, result.id, "FAILURE") == [("task_failure", "OutcomeUnknown")]


def test_a_steps_attempts_are_shown_with_its_workflow_and_its_errors_are_reported(shop, run):
    it = ended(shop, shop.ship.s(7))
    assert endings(shop, "ship:7#label") == [(1, "not_applied"), (2, "raised")]
    shown = run("ops show ship:7").stdout
    assert "Traceback of label: attempt 2" in shown
    assert heard(shop, it.task_id, "FAILURE") == [
        ("task_retry", "NotApplied"),
        ("log", "ValueError"),
        ("task_failure", "ValueError"),
        ("task_failure", "OutcomeUnknown"),
    ]


def test_the_workers_keep_the_charts(shop, run):
    ended(shop, shop.quiet.s())

    def counted():
        return [it["total"]["succeeded"] for it in run.json("trends --task quiet")["tasks"]] == [1]

    eventually(counted, "the sweeper to count it")
    shown = run("trends --task quiet --last day").stdout
    assert "█" in shown
    assert "1 succeeded" in shown
