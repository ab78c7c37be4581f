"""No body, and no way of handing it to a process, makes its record untrue."""

import time

import pytest

from onceproof import InvalidCall, OutcomeUnknown
from support.sandbox import LEASE_TTL
from support.sending import straight
from support.waiting import PATIENCE, eventually

APP = "apps.unusual"


@pytest.fixture(scope="module")
def site(module_sandbox):
    module_sandbox.sql("CREATE TABLE entries AS SELECT 100 AS cents")
    level = "default_transaction_isolation = serializable"
    module_sandbox.sql(f"ALTER DATABASE db_{module_sandbox.schema} SET {level}")
    tasks = module_sandbox.load(APP)
    module_sandbox.worker(APP, pool="prefork", concurrency=2)
    return tasks


def ended(site, signature):
    return site.once.operations.wait(site.once.enqueue(signature).key, timeout=PATIENCE)


@pytest.mark.parametrize("way", ["enqueue", "direct"])
@pytest.mark.parametrize(
    ("task", "effect"), [("mail_and_die", "mail:"), ("ship_and_die", "mail:step-")]
)
def test_a_request_that_is_handed_to_a_second_process_is_not_run_again(site, task, effect, way):
    signature = getattr(site, task).s(way)
    site.once.enqueue(signature) if way == "enqueue" else straight(signature)
    operation = site.once.operations.wait(f"{task[:4]}:{way}", timeout=PATIENCE)
    assert (operation.state, site.ledger.count(effect + way)) == ("outcome_unknown", 1)


@pytest.mark.parametrize(("kind", "result"), [("coroutine", "sent"), ("generator", ["sent"])])
def test_work_that_a_body_returns_undone_is_done(site, kind, result):
    assert site.lazy.delay(kind).get(PATIENCE) == result
    assert site.ledger.count(kind) == 1


def test_a_step_that_returns_a_coroutine_runs_it_as_that_step(site):
    assert site.lazy_step.delay(1).get(PATIENCE) == "sent"
    assert [entry["key"] for entry in site.ledger.entries("step")] == ["lazy-step:1#send"]


def test_autoretry_sees_the_error_of_a_coroutine(site):
    assert site.lazy_and_flaky.delay().get(PATIENCE) == "sent"
    assert site.ledger.count("flaky") == 2


def test_a_step_result_that_cannot_be_kept_stops_the_next_step_on_every_run(site):
    failed = ended(site, site.label_and_mail.s(1))
    site.once.operations.retry(failed)
    again = site.once.operations.wait(failed.key, timeout=PATIENCE)
    for operation in (failed, again):
        assert operation.state == "failed"
        assert "'label:1#label' was applied, but the result cannot be serialised" in operation.error
    assert (again.attempt, site.ledger.count("label"), site.ledger.count("mailed")) == (2, 1, 0)


@pytest.mark.parametrize("n", [0, 1], ids=["not_applied_on", "NotApplied"])
def test_another_tasks_refusal_is_not_taken_for_the_bodys_own(site, n):
    with pytest.raises(OutcomeUnknown):
        site.asks_another.delay(n).get(PATIENCE)
    assert site.ledger.count(f"asks:{n}") == 1


def test_a_body_that_calls_a_task_with_its_own_concurrency_key_gets_an_error(site):
    with pytest.raises(InvalidCall, match="holds the concurrency key 'tenant:1'"):
        site.outer.delay(1).get(PATIENCE)
    assert site.once.operations.get("inner:1") is None


def test_serialisable_bodies_outlast_heartbeats_and_each_other(site, module_sandbox):
    with site.ledger.hold("withdrawing") as gate:
        keys = [site.once.enqueue(site.withdraw.s(n)).key for n in range(2)]
        gate.wait_for_arrival(2)
        time.sleep(LEASE_TTL * 0.6)  # two heartbeats
    operations = [site.once.operations.wait(key, timeout=PATIENCE) for key in keys]
    assert [each.state for each in operations] == ["succeeded"] * 2
    assert min(each.attempt for each in operations) == 1
    assert module_sandbox.sql("SELECT sum(cents) FROM entries") == [(0,)]
    assert {entry["level"] for entry in site.ledger.entries("level")} == {"serializable"}


def test_a_call_with_a_new_parameter_waits_for_a_worker_that_fits(site, module_sandbox):
    send = f"from {APP} import *; [greet.delay(1, language='de') for _ in 'ab']"
    assert module_sandbox.run("python", "-c", send, env={"VERSION": "2"}).returncode == 0
    why = "SELECT error FROM {schema}.outbox WHERE key = 'greet:1' AND error LIKE '%language%'"
    eventually(lambda: module_sandbox.sql(why), "the first call to be turned away")
    waiting = site.once.operations.get("greet:1")
    assert (waiting.state, waiting.attempt) == ("pending", 0)

    under_old_name = site.app.signature("hello", [2])
    site.once.enqueue(under_old_name, key="greet:2")
    for worker in module_sandbox.children:
        worker.kill()
    module_sandbox.worker(APP, env={"VERSION": "2"})
    results = [site.once.operations.wait(f"greet:{n}", timeout=PATIENCE).result for n in (1, 2)]
    assert results == ["de", "en"]
