"""`pause` and `resume`, what is said of held work, and why each operation waits."""

import re
import shlex
from types import ModuleType

import pytest

from onceproof import NotApplied, Throttled, current_operation
from onceproof.jobs.flow import breaker
from onceproof.models.admin import lines
from onceproof.models.flow import gates, restores
from onceproof.models.postgres.statement import Statement
from onceproof.testing import drain
from support.commands import Commands

DOCTOR = "doctor --timeout 0.01"
IN_THE_BROKER_FOR_DAYS = """
    UPDATE {schema}.outbox SET state = 'sent', queue = 'nowhere',
        since = now() - interval '2 days', created_at = now() - interval '2 days'
"""


@pytest.fixture
def database(once):
    return once._services.runtime.database


@pytest.fixture
def run(once):
    module = ModuleType("held_shop")
    module.app = once.app
    return Commands(module)


@pytest.fixture
def define(once):
    def define(function=lambda n: None, **options):
        @once.task(name="shop.pay", key="pay:{n}", shared=False, **options)
        def pay(n):
            return function(n)

        return pay

    return define


@pytest.fixture
def why(once, run):
    """The library's sentence, once every command has given the same."""

    def why(key):
        said = once.operations.get(key).waits_for
        [listed] = [it for it in run.json("ops list") if it["key"] == key]
        assert listed["waits_for"] == run.json("ops", "show", key)["waits_for"] == said
        assert run("ops", "show", key).stdout.splitlines()[1] == said
        assert said[:150] in run("ops list").stdout
        return said

    return why


def findings(run, *checks):
    """No worker runs here, which is a problem of its own."""
    return [it for it in run.json(DOCTOR, status=1)["checks"] if it["check"] in checks]


def raising(error):
    def body(_):
        raise error

    return body


def test_pause_and_resume_say_what_waits_or_that_nothing_changed(once, run, define):
    done = []
    pay = define(done.append)
    assert "Did you mean 'shop.pay'" in run("pause shop.pya", status=1).stderr
    assert "Did you mean 'shop.pay'" in run("resume shop.pya --dry-run", status=1).stderr
    assert "Paused shop.pay" in run("pause pay --by ada").stdout
    once.enqueue_many([pay.s(n) for n in range(3)])
    drain()
    again = run("pause pay --by bob").stdout
    assert re.search(r"Nothing was changed.\n  Paused by ada at .* Waiting: 3\.", again)
    [hold] = run.json("status")["held"]["tasks"]
    assert (hold["reason"], hold["by"], hold["waiting"]) == ("paused", "ada", 3)
    assert run.json("pause pay") == {"task": "shop.pay", "changed": False, "holds": [hold]}
    assert re.search(r"3 +shop.pay +paused +Paused by ada", run("status").stdout)
    [note] = findings(run, "holds")
    assert note["level"] == "note"

    assert not run.json("resume pay --dry-run")["changed"]
    drain()
    assert done == []
    assert "Resumed shop.pay" in run.paste(f"{note['fix']} --by bob").stdout
    drain()
    assert done == [0, 1, 2]
    assert once.events.list(key="shop.pay")[-1].data["by"] == "bob"
    assert "is not held. Nothing was changed." in run("resume pay").stdout


def test_restore_is_a_problem_and_resuming_needs_consent(run, define, database, why):
    done = []
    pay = define(done.append)
    pay.delay(1)
    restores.hold(database, ["shop.pay"])
    pay.delay(2)
    assert "went back in time" in why("pay:1")
    assert "waits for a worker" in why("pay:2")
    [found] = findings(run, "restore")
    assert (found["level"], "with 1 waiting" in found["message"]) == ("problem", True)
    listing = shlex.split(re.search(r"ops list .*?Z", found["fix"])[0])
    assert [it["key"] for it in run.json(*listing)] == ["pay:1"]

    for answer in ("", "n\n"):
        assert "may have been applied" in run("resume pay", answer=answer, status=1).stdout
    assert run("resume pay --json", status=1).stdout == ""
    drain()
    assert (done, "went back in time" in why("pay:1")) == ([2], True)
    run("resume pay", answer="y\n")
    drain()
    assert (done, findings(run, "restore")) == ([2, 1], [])


def test_breaker_is_shown_with_its_failures_and_next_probe(once, run, define, why, monkeypatch):
    monkeypatch.setattr(breaker, "_FIRST_PROBE_AFTER", 600)
    pay = define(raising(TimeoutError()), breaker=2)
    once.enqueue_many([pay.s(n) for n in range(5)])
    drain(seconds=0)
    assert "its breaker holds it, after 2 ambiguous" in why("pay:4")
    [hold] = run.json("status")["held"]["tasks"]
    assert (hold["reason"], hold["failures"], hold["waiting"]) == ("breaker", 2, 3)
    assert hold["until"] > hold["since"]
    assert "The next probe is at" in findings(run, "holds")[0]["message"]
    run("pause pay --by ada")
    assert "ada paused" in why("pay:4")


def test_rate_keys_are_listed_and_counted_within_bounds(once, run, define, database, why):
    pay = define(rate="1/h", rate_key="payments")
    once.enqueue_many([pay.s(n) for n in range(4)])
    drain(seconds=0)
    assert why("pay:3") == "It waits for its turn under the rate key 'payments', at 1/h."
    assert re.search(r"3 +payments +rate +Its rate is 1/h", run("status").stdout)
    run("pause pay --by ada")
    assert "ada paused" in why("pay:3")

    many = f"""
        INSERT INTO {{schema}}.gates (name, throttled_until, look_at)
        SELECT 'rate:' || n, now() + interval '1 day', now() + interval '1 day'
        FROM generate_series(0, {lines.LONGEST_COUNTED}) n
    """
    database.run(Statement(many))
    held = run.json("status")["held"]
    assert (len(held["rate_keys"]), held["all_counted"]) == (20, False)
    assert held["rate_key_counts"]["throttled"] == lines.LONGEST_COUNTED
    assert "and at least 9,980 more rate keys" in run("status").stdout
    assert "Throttled: at least 10,000 rate keys" in findings(run, "holds")[1]["message"]


def test_paused_work_in_the_broker_is_neither_stuck_nor_an_old_backlog(run, define, database, why):
    pay = define()
    pay.delay(1)
    pay.delay(2)
    database.run(Statement(IN_THE_BROKER_FOR_DAYS))
    database.run(Statement("UPDATE {schema}.outbox SET state = 'due' WHERE key = 'pay:2'"))
    assert why("pay:1") == "It waits for a worker of the queue 'nowhere', which no worker consumes."
    before = run.json("status")
    assert before["stuck"][0]["obstacle"] == "unserved_queue"
    assert before["outbox"]["oldest_sent_seconds"] > 86_400

    run("pause pay --by ada")
    assert "a person to resume shop.pay, which ada paused" in why("pay:1")
    for exact in ("", "--exact"):
        after = run.json(f"status {exact}")
        assert (after["stuck"], after["outbox"]["oldest_sent_seconds"]) == ([], None)
    assert after["held"]["tasks"][0]["waiting"] == 2


def test_pause_hides_no_other_task_behind_it(once, run, define, database):
    define().delay(1)
    database.run(Statement(IN_THE_BROKER_FOR_DAYS))
    once.enqueue(once.app.signature("shop.other"), key="other")
    behind = """
        UPDATE {schema}.outbox SET queue = 'nowhere', since = now() - interval '1 day',
            envelope = (SELECT envelope FROM {schema}.outbox WHERE key = 'pay:1')
        WHERE key = 'other'
    """
    database.run(Statement(behind))
    run("pause pay")
    assert 86_000 < run.json("status")["outbox"]["oldest_sent_seconds"] < 2 * 86_000


@pytest.mark.parametrize(
    ("body", "options", "key", "said"),
    [
        (raising(NotApplied("down")), {}, "pay:1", "its next try, at 2"),
        (raising(Throttled(600)), {}, "pay:2", "the rate key 'shop.pay', which is throttled until"),
        (
            raising(NotApplied("down")),
            {"concurrency_key": lambda n: "all", "ordered": True},
            "pay:2",
            "a seat under the concurrency key 'all', which 'pay:1' holds.",
        ),
        (None, {"debounce": 600, "effect": "idempotent"}, "pay:1@1", "more calls to merge with"),
        (
            lambda _: current_operation().sleep("nap", 600),
            {"effect": "steps"},
            "pay:1",
            "the end of the sleep 'nap', until 2",
        ),
        (
            lambda _: current_operation().wait_for("paid"),
            {"effect": "steps"},
            "pay:1",
            "the signal 'paid', with no time-out.",
        ),
    ],
    ids=["retry", "throttled", "seat", "debounce", "sleep", "signal"],
)
def test_each_wait_has_its_true_reason(once, define, why, body, options, key, said):
    pay = define(body, default_retry_delay=600, **options)
    pay.delay(1)
    pay.delay(2)
    drain(seconds=0)
    assert why(key).startswith(f"It waits for {said}")


def test_countdown_is_the_reason_until_it_is_over(define, why, database):
    define().apply_async([1], countdown=600)
    gates.pause(database, "shop.pay", "ada")
    assert why("pay:1").startswith("It waits for its time, at 2")
    drain()
    assert "ada paused" in why("pay:1")


def test_what_was_applied_before_a_restore_is_settled_as_applied(once, run, define, database):
    done = []
    pay = define(done.append)
    first = pay.delay(1)
    pay.delay(2)
    restores.hold(database, ["shop.pay"])
    pay.delay(3)
    run("ops resolve pay:3 applied --yes", status=1)
    run("ops resolve --task shop.pay applied --yes")
    run("ops resolve pay:1 applied --yes --result 7")
    run("resume pay --yes")
    drain()
    assert (sorted(done), first.get(5)) == ([2, 3], 7)
