"""Work that cannot go on is reported by `doctor`, `status` and the metrics, until it does go on."""

import pytest

from onceproof import InvalidCall, NotApplied
from onceproof.tasks.flower.metrics import Readings
from onceproof.tasks.services import services_of
from support.commands import Commands
from support.sending import straight
from support.waiting import PATIENCE, eventually


@pytest.fixture(scope="module")
def shop(module_sandbox):
    module_sandbox.env["ONCEPROOF_LEASE_TTL"] = "1"
    shop = module_sandbox.load("apps.shop")
    module_sandbox.worker("apps.shop", pool="prefork")
    return shop


def stuck(shop):
    return {each["example_key"]: each for each in Commands(shop).json("status")["stuck"]}


def wait(shop, key):
    return shop.once.operations.wait(key, PATIENCE)


def test_what_no_worker_can_take_is_reported_and_goes_on_once_one_can(shop, module_sandbox):
    enqueue = "SELECT {schema}.enqueue(%s, %s, %s::jsonb)"
    module_sandbox.sql(enqueue, ["shop.next_release", "early", "[]"])
    module_sandbox.sql(enqueue, [shop.charge.name, "typed", '[{"__type__": "x", "__value__": 1}]'])
    shop.once.enqueue(shop.mail.s("pickled").set(serializer="pickle"))
    shop.once.enqueue(shop.charge.s("astray").set(queue="no where"))
    module_sandbox.sql("UPDATE {schema}.outbox SET created_at = created_at - interval '1 min'")
    expected = {
        "early": "unknown_task",
        "typed": "unreadable",
        "mail:pickled": "unreadable",
        "charge:astray": "unserved_queue",
    }
    eventually(
        lambda: {key: it["obstacle"] for key, it in stuck(shop).items()} == expected, "all four"
    )
    assert "cannot go on" in Commands(shop)("status").stdout
    [gauge] = [m for m in Readings(services_of(shop.app))._read() if m.name == "onceproof_stuck"]
    risen = {each.labels["reason"]: each.value for each in gauge.samples if each.value}
    assert risen == {"unknown_task": 1, "unreadable": 2, "unserved_queue": 1}
    checks = Commands(shop).json("doctor --ignore durability --timeout 0.5", status=1)["checks"]
    problems = [each for each in checks if each["level"] == "problem"]
    assert sorted(each["check"] for each in problems) == ["payloads", "payloads", "queues", "tasks"]
    assert "-Q 'no where'" in str([each["fix"] for each in problems])

    shop.app.control.add_consumer("no where")
    module_sandbox.sql(
        """UPDATE {schema}.outbox SET body_type = 'application/json', body = '[["pickled"], {}, {}]'
        WHERE key = 'mail:pickled'"""
    )
    shop.once.operations.cancel("early")
    shop.once.operations.cancel("typed")
    assert wait(shop, "charge:astray").state == wait(shop, "mail:pickled").state == "succeeded"
    eventually(lambda: not stuck(shop), "nothing to be stuck")
    module_sandbox.sql("UPDATE {schema}.outbox SET failures = 9")
    eventually(lambda: not module_sandbox.sql("SELECT 1 FROM {schema}.outbox"), "an empty outbox")


def test_caller_of_a_delay_that_no_worker_can_read_is_told(shop):
    result = straight(shop.charge.s("unread").set(serializer="pickle"))
    with pytest.raises(InvalidCall, match="cannot read this call"):
        result.get(PATIENCE)


def test_operation_that_lost_its_message_runs_and_answers_its_caller(shop, module_sandbox):
    follower = shop.charge.si("follower")
    first = shop.once.enqueue(shop.charge.s("lost").set(countdown=3600, link=follower))
    module_sandbox.sql(
        """WITH lost AS (DELETE FROM {schema}.outbox WHERE key = 'charge:lost')
        UPDATE {schema}.operations SET due_at = now() WHERE key = 'charge:lost'"""
    )
    assert shop.app.AsyncResult(first.task_id).get(PATIENCE)["order"] == "lost"
    assert wait(shop, "charge:follower").state == "succeeded"
    assert shop.ledger.count("charge:lost") == 1


def test_failed_operation_that_lost_its_message_can_be_run_again(shop, module_sandbox):
    with pytest.raises(NotApplied):
        shop.mail.delay("again", ["refused", "ok"]).get(PATIENCE)
    lose = "DELETE FROM {schema}.outbox WHERE key = 'mail:again' AND state = 'kept' RETURNING 1"
    eventually(lambda: module_sandbox.sql(lose), "its message to be kept")
    shop.once.operations.retry(shop.once.operations.get("mail:again"))
    assert wait(shop, "mail:again").state == "succeeded"
    assert shop.ledger.count("mail:again") == 1


def test_call_whose_parameters_decode_as_no_dict_is_reported(shop, module_sandbox):
    """The function `enqueue` of an earlier release let it in."""
    shop.once.enqueue(shop.charge.s("odd").set(countdown=3600))
    module_sandbox.sql(
        """WITH due AS (UPDATE {schema}.operations SET due_at = now() WHERE key = 'charge:odd')
        UPDATE {schema}.outbox SET since = now(),
            body = '[[], {"__type__": "decimal", "__value__": "1"}, {}]' WHERE key = 'charge:odd'"""
    )
    assert eventually(lambda: stuck(shop).get("charge:odd"), "it")["obstacle"] == "unreadable"
    assert shop.charge.delay("next").get(PATIENCE)["order"] == "next"
