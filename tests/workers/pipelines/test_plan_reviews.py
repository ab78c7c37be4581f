from concurrent.futures import ThreadPoolExecutor

import pytest

from onceproof import NotFound, StaleDecision
from support.todos import await_review, said
from support.waiting import PATIENCE


@pytest.fixture(scope="module")
def exports(module_sandbox):
    exports = module_sandbox.load("apps.exports")
    module_sandbox.worker("apps.exports", pool="threads", concurrency=2)
    return exports


@pytest.fixture
def once(exports):
    return exports.once


@pytest.fixture
def key(once, request):
    """A todo whose first plan is open."""
    once.todos.add("Export", pipeline="planned-export", key=request.node.name)
    await_review(once, request.node.name)
    return request.node.name


def test_nothing_runs_before_approval_and_the_approved_plan_is_what_runs(exports, once, key):
    assert once.todos.get(key).state == "awaiting_review"
    with pytest.raises(TimeoutError):
        once.todos.wait(key, timeout=0)
    assert exports.ledger.count(f"worker:{key}") == 0

    once.reviews.approve(key, 1, by="reviewer")
    assert "approved by reviewer" in said(once.todos.wait(key, PATIENCE))
    assert exports.ledger.entries(f"worker:{key}")[0]["plan"] == once.reviews.get(key).subject


def test_a_button_for_an_old_plan_is_refused_and_the_new_plan_is_untouched(exports, once, key):
    old = once.reviews.tokens(key, 1)
    once.reviews.revise(key, 1, by="reviewer", feedback="Add a header.")
    assert await_review(once, key, 2).subject == "Export three rows. Add a header."
    new = once.reviews.tokens(key, 2)
    with pytest.raises(StaleDecision):
        once.reviews.decide(old.approve, by="reviewer")
    with pytest.raises(StaleDecision):
        once.reviews.deny(key, 1, by="reviewer")
    with pytest.raises(NotFound):
        once.reviews.decide(new.approve[:-1], by="reviewer")

    once.reviews.decide(new.approve, by="reviewer")
    assert once.todos.wait(key, PATIENCE).state == "done"
    [work] = exports.ledger.entries(f"worker:{key}")
    assert (work["plan"], work["feedback"]) == ("Export three rows. Add a header.", "")


def test_a_denied_plan_ends_the_todo_for_good(exports, once, key):
    once.reviews.deny(key, 1, by="reviewer", reason="Too risky")
    todo = once.todos.add("Export", pipeline="planned-export", key=key)
    assert (todo.state, todo.follow_up, once.reviews.get(key).version) == ("denied", None, 1)
    assert "denied by reviewer: Too risky" in said(todo)
    assert exports.ledger.count(f"worker:{key}") == 0


def test_a_plan_that_nobody_decides_expires(once):
    once.todos.add("Export", pipeline="impatient", key="impatient")
    assert once.todos.wait("impatient", PATIENCE).state == "expired"
    with pytest.raises(StaleDecision):
        once.reviews.approve("impatient", 1, by="reviewer")


def test_cancelling_closes_the_review(once, key):
    assert once.todos.cancel(key).state == "cancelled"
    with pytest.raises(StaleDecision):
        once.reviews.approve(key, 1, by="reviewer")


@pytest.mark.parametrize("race", range(3))
def test_racing_decisions_make_one_decision_and_one_run(exports, once, key, race):
    decisions = [
        lambda: once.reviews.approve(key, 1, by="first"),
        lambda: once.reviews.deny(key, 1, by="second"),
        lambda: once.reviews.revise(key, 1, by="third", feedback="Again."),
    ]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(decide) for decide in (decisions * 2)[race : race + 4]]
    [won] = {future.result().state for future in futures if not future.exception()}
    if won == "superseded":
        once.reviews.deny(key, await_review(once, key, 2).version, by="second")
    todo = once.todos.wait(key, PATIENCE)
    assert (todo.state, len(todo.runs)) == ("done" if won == "approved" else "denied", 1)
    assert exports.ledger.count(f"worker:{key}") == (won == "approved")
