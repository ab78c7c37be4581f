import threading

import pytest

from onceproof import InvalidCall, NotFound, OperationFailed, OutcomeUnknown, StaleDecision
from support.waiting import PATIENCE, eventually


@pytest.fixture
def request_refund(shop, reaches):
    def send(order, *args):
        result = shop.refund.delay(order, *args)
        reaches(f"refund:{order}", "awaiting_review")
        return result

    return send


def openings(shop, key):
    return [event.type for event in shop.once.events.list(key=key)].count("review.open")


def test_replay_of_finished_action_opens_no_second_review(shop, request_refund, parked):
    first, duplicate = request_refund(1), shop.refund.delay(1)
    parked(2, "refund:1")
    review = shop.once.reviews.get("refund:1")
    assert (review.version, review.state, review.expires_at) == (1, "open", None)
    assert review.subject == "apps.shop.refund(order=1, script=('ok',), note=None)"
    assert shop.ledger.count("refund:1") == 0

    assert shop.once.reviews.approve("refund:1", 1, by="on-call").decided_by == "on-call"
    assert first.get(PATIENCE) == duplicate.get(PATIENCE) == shop.refund.delay(1).get(PATIENCE)
    assert shop.ledger.count("refund:1") == openings(shop, "refund:1") == 1


@pytest.mark.parametrize("state", ["failed", "outcome_unknown", "denied", "expired", "cancelled"])
def test_every_other_outcome_is_kept_too(shop, module_sandbox, request_refund, state):
    key, script = f"refund:{state}", ["refused" if state == "failed" else "timeout"]
    first = request_refund(state, script)
    if state == "denied":
        shop.once.reviews.deny(key, 1, by="on-call", reason="too much")
    elif state == "expired":
        module_sandbox.sql("UPDATE {schema}.reviews SET expires_at = now() WHERE key = %s", [key])
    elif state == "cancelled":
        shop.once.operations.cancel(key)
    else:
        shop.once.reviews.approve(key, 1, by="on-call")
    if state in ("denied", "expired", "cancelled"):
        with pytest.raises(StaleDecision):
            shop.once.reviews.approve(key, 1, by="on-call")
    assert isinstance(first.get(PATIENCE, propagate=False), Exception)

    with pytest.raises(OutcomeUnknown if state == "outcome_unknown" else OperationFailed):
        shop.refund.delay(state, script).get(PATIENCE)
    assert shop.once.operations.get(key).state == state
    assert openings(shop, key) == 1
    assert shop.ledger.count(key) == (state == "outcome_unknown")


def test_a_wrong_version_or_token_changes_nothing(shop, request_refund):
    reviews = shop.once.reviews
    request_refund(2)
    tokens = reviews.tokens("refund:2", 1)
    for version in (0, 2, "1", None, True, 2**70):
        with pytest.raises(NotFound):
            reviews.approve("refund:2", version, by="on-call")
    for token in ("", None, tokens.approve[:-1], tokens.approve + " ", "\0\ud800"):
        with pytest.raises(NotFound):
            reviews.decide(token, by="on-call")
    with pytest.raises(InvalidCall):
        reviews.revise("refund:2", 1, by="on-call", feedback="less")
    with pytest.raises(InvalidCall):
        reviews.approve("refund:2", 1, by="")
    assert reviews.get("refund:2").state == "open"


def test_tokens_are_stored_hashed_and_follow_the_decision(shop, module_sandbox, request_refund):
    reviews = shop.once.reviews
    result = request_refund(3)
    older, newer = reviews.tokens("refund:3", 1), reviews.tokens("refund:3", 1)
    assert older.approve not in str(module_sandbox.sql("SELECT * FROM {schema}.review_tokens"))
    assert reviews.decide(older.approve, by="on-call") == reviews.decide(
        newer.approve, by="support"
    )
    with pytest.raises(StaleDecision):
        reviews.decide(older.deny, by="support")
    with pytest.raises(StaleDecision):
        reviews.tokens("refund:3", 1)
    assert result.get(PATIENCE) == {"attempt": 1}


def test_racing_decisions_give_one_decision_and_one_run(shop, request_refund):
    for order in range(10, 15):
        request_refund(order)
        key, outcomes, together = f"refund:{order}", [], threading.Barrier(4)

        def decide(verb, key=key, outcomes=outcomes, together=together):
            together.wait()
            try:
                outcomes.append(getattr(shop.once.reviews, verb)(key, 1, by=verb).state)
            except StaleDecision:
                outcomes.append("stale")

        threads = [threading.Thread(target=decide, args=[verb]) for verb in ("approve", "deny") * 2]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        decision = shop.once.reviews.get(key).state
        assert sorted(outcomes) == [decision, decision, "stale", "stale"]
        ended = shop.once.operations.wait(key, PATIENCE)
        assert (ended.state, shop.ledger.count(key)) == (
            ("succeeded", 1) if decision == "approved" else ("denied", 0)
        )


def test_an_open_review_outlasts_every_worker_and_redis(sandbox):
    shop = sandbox.load("apps.shop")
    worker = sandbox.worker("apps.shop")
    task_id = shop.refund.apply_async([1], link=shop.follow.s("approved")).id
    eventually(lambda: shop.once.reviews.get("refund:1"), "the review")
    tokens = shop.once.reviews.tokens("refund:1", 1)
    worker.kill()
    sandbox.redis.flushdb()
    shop.once.reviews.decide(tokens.approve, by="on-call")
    sandbox.worker("apps.shop")
    assert shop.app.AsyncResult(task_id).get(PATIENCE) == {"attempt": 1}
    shop.ledger.wait_for("followed approved")
    assert openings(shop, "refund:1") == 1
