"""`once.reviews.list`, as an application's approval inbox uses it."""

from datetime import timedelta

import pytest

from onceproof import InvalidCall, InvalidKey, NotFound
from support.commands import Commands
from support.todos import await_review
from support.waiting import eventually


def keys(reviews):
    return [review.key for review in reviews]


@pytest.fixture
def shop(sandbox):
    """Five calls that await review, and no worker left to sweep them."""
    shop, worker = sandbox.load("apps.shop"), sandbox.worker("apps.shop")
    for order in (3, 1, 5, 2, 4):
        shop.refund.delay(order)
        eventually(lambda order=order: shop.once.reviews.get(f"refund:{order}"), "the review")
    worker.kill()
    return shop


def test_pages_are_newest_first_and_go_on_after_a_review_that_was_decided(shop):
    reviews = shop.once.reviews
    first = reviews.list(state="open", limit=2)
    assert first == [reviews.get("refund:4"), reviews.get("refund:2")]
    assert {(review.kind, review.decided_at) for review in first} == {("operation", None)}

    denied = reviews.deny("refund:2", 1, by="on-call")
    assert denied.decided_at > denied.opened_at
    assert keys(reviews.list(state="open", limit=2, after="refund:2")) == ["refund:5", "refund:1"]
    assert keys(reviews.list(state="open", limit=2, after="refund:1")) == ["refund:3"]
    assert reviews.list(state="open", limit=2, after="refund:3") == []
    assert reviews.list(state="denied") == [denied]
    assert keys(reviews.list(since=denied.opened_at)) == ["refund:4", "refund:2"]
    assert keys(reviews.list(since=denied.opened_at + timedelta(microseconds=1))) == ["refund:4"]


def test_reviews_opened_at_one_moment_are_each_listed_once(shop, sandbox):
    sandbox.sql("UPDATE {schema}.reviews SET opened_at = now()")
    found = []
    while page := shop.once.reviews.list(limit=2, after=found[-1] if found else None):
        found += keys(page)
    assert found == [f"refund:{order}" for order in (5, 4, 3, 2, 1)]


def test_an_overdue_review_is_expired_before_any_sweeper_has_closed_it(shop, sandbox):
    sandbox.sql("UPDATE {schema}.reviews SET expires_at = now() WHERE key <> 'refund:1'")
    assert keys(shop.once.reviews.list(state="open")) == ["refund:1"]
    expired = shop.once.reviews.list(state="expired")
    assert [review.state for review in expired] == ["expired"] * 4
    assert [review["key"] for review in Commands(shop).json("reviews list")] == ["refund:1"]


def test_a_plan_is_listed_in_its_latest_version_only(sandbox):
    once = sandbox.load("apps.exports").once
    sandbox.worker("apps.exports")
    once.todos.add("Export", pipeline="planned-export", key="export")
    await_review(once, "export")
    once.reviews.revise("export", 1, by="reviewer", feedback="Add a header.")
    second = await_review(once, "export", 2)
    assert second.kind == "todo"
    assert once.reviews.list() == [second]
    assert once.reviews.list(state="superseded") == []


def test_bad_arguments_are_refused(sandbox):
    sandbox.env["ONCEPROOF_MAX_PAGE"] = "200"
    reviews = sandbox.load("apps.shop").once.reviews
    assert reviews.list(limit=200) == []
    for wrong in ({"state": "pending"}, {"since": "today"}, {"limit": 0}, {"limit": 201}):
        with pytest.raises(InvalidCall):
            reviews.list(**wrong)
    with pytest.raises(InvalidKey):
        reviews.list(after=7)
    with pytest.raises(NotFound):
        reviews.list(after="refund:1")
