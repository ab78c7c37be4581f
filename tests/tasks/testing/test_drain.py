"""`drain()` does what a worker would, and waits for nothing."""

from unittest import mock

import pytest
from celery import chain, chord

from onceproof import (
    Applied,
    Check,
    InvalidCall,
    NotApplied,
    OutcomeUnknown,
    SetupError,
    Work,
    current_operation,
)
from onceproof.tasks.testing import worker
from onceproof.testing import drain, isolated

DAY = 86_400


@pytest.fixture
def done():
    return []


@pytest.fixture
def cook(once, done):
    @once.task(key="cook:{dish}")
    def cook(dish):
        done.append(dish)
        return dish

    return cook


@pytest.fixture
def serve(app, done):
    @app.task(shared=False)
    def serve(food):
        done.append(("served", food))
        return food

    return serve


def states(operations):
    return [(operation.key, operation.state) for operation in operations]


def test_nothing_runs_until_the_drain_and_then_once_in_order(once, cook, done):
    first, again = cook.delay("soup"), cook.delay("soup")
    once.enqueue(cook.s("pie"))
    assert done == []
    assert sorted(states(drain())) == [("cook:pie", "succeeded"), ("cook:soup", "succeeded")]
    assert done == ["soup", "pie"]
    assert first.get(timeout=5) == again.get(timeout=5) == "soup"
    assert drain() == []


def test_retries_are_run_without_their_countdowns(once):
    @once.task(key="call:{n}", effect="idempotent", autoretry_for=(TimeoutError,))
    def call(n):
        if current_operation().attempt < 3:
            raise TimeoutError
        return "through"

    result = call.delay(1)
    [operation] = drain()
    assert (operation.attempt, result.get(timeout=5)) == (3, "through")
    assert (operation.updated_at - operation.created_at).total_seconds() >= 360


def test_a_skipped_wait_still_counts_against_the_key_window(once):
    @once.task(key="call:{n}", effect="idempotent", bind=True)
    def call(self, n):
        raise self.retry(countdown=DAY)

    once.enqueue(call.s(1))
    [operation] = drain()
    assert (operation.state, operation.attempt) == ("outcome_unknown", 1)


def test_a_plain_tasks_retries_are_run_too(app, once, done):
    @app.task(bind=True, shared=False)
    def plain(self):
        done.append(self.request.retries)
        if self.request.retries < 2:
            raise self.retry(countdown=DAY)

    plain.delay()
    drain()
    assert done == [0, 1, 2]


def test_seconds_lets_exactly_that_much_time_pass(once, cook, done):
    once.enqueue(cook.s("stock").set(countdown=DAY))
    cook.apply_async(["bread"], countdown=2 * DAY)
    cook.delay("toast")
    drain(seconds=0)
    assert done == ["toast"]
    drain(seconds=DAY - 600)
    assert done == ["toast"]
    drain(seconds=1200)
    assert done == ["toast", "stock"]
    drain()
    assert done == ["toast", "stock", "bread"]


def test_a_review_stays_open_until_it_is_decided_or_its_time_passes(once, done):
    @once.task(key="refund:{n}", review=True, review_timeout=DAY)
    def refund(n):
        done.append(n)

    once.enqueue_many([refund.s(1), refund.s(2)])
    assert {operation.state for operation in drain()} == {"awaiting_review"}
    once.reviews.approve("refund:1", 1, by="on-call")
    assert states(drain(seconds=DAY + 1)) == [("refund:1", "succeeded"), ("refund:2", "expired")]
    assert done == [1]


def test_an_unknown_outcome_reaches_the_caller_and_its_errback(app, once, done):
    @once.task(key="mail:{n}")
    def mail(n):
        raise TimeoutError("no reply")

    @app.task(shared=False)
    def on_error(request, error, traceback):
        done.append(type(error))

    result = mail.apply_async([1], link_error=on_error.s())
    assert states(drain())[0] == ("mail:1", "outcome_unknown")  # and then its errback
    assert done == [OutcomeUnknown]
    with pytest.raises(OutcomeUnknown):
        result.get(timeout=5)


def test_reconcile_is_asked_until_it_is_believed(once, done):
    def look(n):
        if done:
            return Applied("found")
        raise NotApplied("never heard of it")

    @once.task(key="wire:{n}", reconcile=look)
    def wire(n):
        if current_operation().attempt > 1:
            done.append(n)
        raise TimeoutError

    once.enqueue(wire.s(1))
    [operation] = drain()
    assert (operation.result, operation.attempt, done) == ("found", 2, [1])


def test_links_chains_and_chords_go_on(once, cook, serve, done):
    once.enqueue(cook.s("egg").set(link=serve.s()))
    once.publish(chain(cook.s("rice"), serve.s()))
    once.publish(chord([cook.s("fish"), cook.s("chips")], serve.s()))
    drain()
    served = [entry[1] for entry in done if isinstance(entry, tuple)]
    assert sorted(served, key=str) == [["fish", "chips"], "egg", "rice"]


def test_packs_concurrency_keys_and_subscribers_are_served(once, done):
    @once.task(key="chop:{n}", effect="idempotent", batch=10)
    def chop(n):
        return n

    @once.task(key="bake:{n}", concurrency_key="oven:{oven}")
    def bake(n, oven=1):
        return n

    @once.task
    def announce(event):
        done.append(event["key"])

    once.events.subscribe("operation.succeeded", announce)
    once.enqueue_many([task.s(n) for task in (chop, bake) for n in range(3)])
    drain()
    assert sorted(done) == [f"{name}:{n}" for name in ("bake", "chop") for n in range(3)]


def test_a_pipeline_runs_up_to_its_review_and_then_to_its_verdict(unisolated):
    once = unisolated
    once.pipeline(
        "menu",
        planner=lambda assignment: "Write three courses.",
        workers=[lambda assignment: Work("wrote the menu", data={"courses": 3})],
        verifier=lambda assignment, work: [Check("three courses", work[0].data["courses"] == 3)],
    )
    with isolated(once):
        once.todos.add("Monday's menu", pipeline="menu", key="monday")
        drain()
        assert once.todos.get("monday").state == "awaiting_review"
        once.reviews.approve("monday", 1, by="chef")
        drain()
        assert once.todos.get("monday").state == "done"


def test_a_revoked_operation_is_cancelled(app, once, cook, done):
    operation = once.enqueue(cook.s("liver").set(countdown=60))
    app.AsyncResult(operation.task_id).revoke()
    assert states(drain()) == [("cook:liver", "cancelled")]
    assert done == []


def test_a_mock_of_a_plain_task_lasts_only_as_long_as_its_patch(once, serve, done):
    serve.delay("tea")
    with mock.patch.object(serve, "run", return_value=None) as run:
        drain()
    serve.delay("cake")
    drain()
    assert (run.call_args_list, done) == ([mock.call("tea")], [("served", "cake")])


def test_work_without_end_is_a_failure_and_not_a_hang(once, monkeypatch):
    monkeypatch.setattr(worker, "MOST_ROUNDS", 20)

    @once.task(key="poll:{n}", max_retries=None)
    def poll(n):
        raise NotApplied("not yet", countdown=60)

    poll.delay(1)
    assert drain(seconds=150)[0].attempt == 3
    with pytest.raises(AssertionError, match=r"poll still had work.*drain\(seconds="):
        drain()


def test_a_task_that_the_app_lacks_is_named(app, once):
    once.enqueue(app.signature("billing.invoice", [7]), key="invoice:7")
    with pytest.raises(SetupError, match=r"'billing\.invoice', which this app does not have"):
        drain()


@pytest.mark.parametrize("seconds", [-1, "60", float("nan"), True])
def test_bad_seconds_are_refused(seconds):
    with pytest.raises(InvalidCall, match="seconds"):
        drain(seconds=seconds)


def test_draining_without_isolation_says_how_to_get_it():
    with pytest.raises(SetupError, match="onceproof_isolation fixture"):
        drain()


def test_a_step_that_is_settled_before_its_parent_has_ended_lets_it_go_on(once):
    def notify(_step):
        raise TimeoutError

    @once.task(key="ship:{order}", effect="steps")
    def ship(order):
        try:
            return current_operation().step("notify", notify)
        except OutcomeUnknown:
            step = once.operations.get(f"ship:{order}#notify")
            once.operations.resolve(step, "applied", by="on-call", result="sent")
            raise

    result = ship.delay(1)
    drain()
    assert result.get(timeout=5) == "sent"
    assert once.operations.get("ship:1#notify").attempt == 1
