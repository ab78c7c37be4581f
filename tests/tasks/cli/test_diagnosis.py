"""What is counted, selected and kept is what a person was shown."""

import pytest

from onceproof import NotApplied, current_operation
from onceproof.jobs.admin.overview import Criteria
from onceproof.jobs.operations import apply
from onceproof.models import attempts, operations, transitions
from onceproof.models.postgres.statement import Statement
from onceproof.testing import drain, isolated
from support.commands import Commands

STORED = Statement("SELECT key FROM {schema}.attempt_endings")


@pytest.fixture(scope="module")
def loaded(module_sandbox):
    return module_sandbox.load("apps.shop")


@pytest.fixture
def shop(loaded):
    with isolated(loaded.once):
        yield loaded


@pytest.fixture
def run(shop):
    return Commands(shop)


@pytest.fixture(scope="module")
def raising(loaded):
    @loaded.once.task(key="call:{name}:{number}")
    def call(name, number):
        raise type(name, (Exception,), {})("no reply")

    def raising(**counts):
        loaded.once.enqueue_many([call.s(name, n) for name in counts for n in range(counts[name])])
        drain()

    return raising


def test_six_unknown_steps_count_as_six(shop, run):
    shop.once.enqueue_many([shop.ship.s(n, notify=["timeout"]) for n in range(6)])
    drain()
    status = run.json("status")
    assert status["operations"]["outcome_unknown"] == 6
    assert [(it["error_type"], it["operations"]) for it in status["unknown_causes"]] == [
        ("TimeoutError", 6)
    ]
    steps = {f"ship:{n}#notify" for n in range(6)}
    assert {it["key"] for it in run.json("ops list --state outcome_unknown")} == steps
    report = run.json("ops resolve --all applied --yes")
    assert ({it["key"] for it in report["changed"]}, report["refused"]) == (steps, [])


def test_selecting_by_the_type_of_error_is_exact(run, raising):
    raising(TimeoutError=3, ReadTimeoutError=5, TimeoutErrors=1)
    assert "--error-type=ReadTimeoutError" in run("status").stdout
    assert len(run.json("ops resolve --error-type TimeoutError applied --yes")["changed"]) == 3
    assert run.json("status")["operations"]["outcome_unknown"] == 6
    assert "--error-type is empty" in run("ops resolve --error-type= applied", status=2).stderr


def test_status_says_when_there_are_more_causes(run, raising):
    raising(**{f"Error{n}": 1 for n in range(10)})
    assert "and more" not in run("status").stdout
    raising(Another=1)
    assert "and more" in run("status").stdout
    assert run.json("status")["more_unknown_causes"] is True


def test_what_a_page_waits_for_takes_no_statement_for_each_row(shop, run, monkeypatch):
    @shop.once.task(key="digest:{user}", debounce=60)
    def digest(user):
        pass

    runtime, statements = shop.once._runtime, []
    for user in range(8):
        digest.delay(user)
    drain()
    for user in range(8):
        digest.delay(user)
    assert "waits for more calls" in run("ops cancel --all --dry-run").stdout
    assert "waits for more calls" in run("ops search digest:3").stdout
    real = runtime.database.run
    runtime.database.run(
        Statement("UPDATE {schema}.operations SET due_at = created_at WHERE attempt = 0")
    )
    monkeypatch.setattr(
        runtime.database, "run", lambda it, **given: statements.append(it) or real(it, **given)
    )
    page = runtime.overview.find(Criteria(state="pending"))
    assert [bool(it.waits_for) for it in page] == [True] * 8
    assert len(statements) == len(set(statements))


@pytest.mark.parametrize("command", ["ops forget ship:1", "prune --older-than 0s --yes"])
def test_forget_and_prune_reach_the_tracebacks_of_an_operation_and_its_steps(shop, run, command):
    database = shop.once._runtime.database
    shop.ship.delay(1, label=["not_applied", "ok"], notify=["refused"])
    drain()
    assert {key for (key,) in database.run(STORED)} == {"ship:1", "ship:1#label", "ship:1#notify"}
    assert shop.once.operations.attempts("ship:1")[-1].ending == "raised"  # its label stands
    run(command)
    # As would an attempt that had been given up, and ends only now.
    attempts.note(database, "ship:1#label", attempts.Noted(1, "raised", "late", "late"))
    assert database.run(STORED) == []
    for key in ("ship:1", "ship:1#label"):
        assert not any(it.error or it.traceback for it in shop.once.operations.attempts(key))


def test_endless_retries_keep_the_first_traceback_and_the_latest(shop):
    @shop.once.task(key="poll:{n}", max_retries=30)
    def poll(n):
        if current_operation().attempt <= 25:
            raise NotApplied("not yet", countdown=0)

    poll.delay(1)
    drain()
    found = shop.once.operations.attempts("poll:1")
    assert [it.ending for it in found] == ["not_applied"] * 25 + ["succeeded"]
    assert [it.number for it in found if it.traceback] == [1, *range(6, 26)]


def test_a_transaction_that_is_rolled_back_keeps_its_traceback(shop):
    @shop.once.task(key="book:{n}", effect="transactional")
    def book(n):
        current_operation().session.connection().exec_driver_sql("SELECT 1 / 0")

    book.delay(1)
    drain()
    [attempt] = shop.once.operations.attempts("book:1")
    assert 'exec_driver_sql("SELECT 1 / 0")' in attempt.traceback


def test_a_claim_that_a_pack_hands_back_is_no_failure(shop):
    key, database = shop.once.enqueue(shop.charge.s(1)).key, shop.once._runtime.database
    claimant = transitions.Claimant("token", shop.charge._definition.policy.text, 30, "host:1")
    seen = operations.read(database, key)
    transitions.claim(
        database, seen, claimant, needs_approval=False, concurrency_limit=1, out_of_turn=True
    )
    apply.give_back(database, "token", {key})
    drain()
    assert [it.ending for it in shop.once.operations.attempts(key)] == ["not_begun", "succeeded"]


def test_a_denial_is_not_called_an_error(shop, run):
    shop.refund.delay(1)
    drain()
    shop.once.reviews.deny("refund:1", 1, by="ada", reason="Not ours.")
    shown = run("ops show refund:1").stdout
    assert "  Reason  " in shown
    assert "  Error  " not in shown


def test_cancel_leaves_alone_what_was_approved_after_its_preview(shop, run, monkeypatch):
    shop.once.enqueue_many([shop.refund.s(1), shop.refund.s(2)])
    drain()

    def approve_meanwhile(*_, **__):
        shop.once.reviews.approve("refund:1", 1, by="a colleague")
        return True

    monkeypatch.setattr("onceproof.tasks.cli.consent.is_given", approve_meanwhile)
    report = run.json("ops cancel --task refund", status=1)
    assert report["changed"] == [{"key": "refund:2", "state": "cancelled"}]
    assert shop.once.operations.get("refund:1").state == "pending"
