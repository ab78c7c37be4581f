import pytest
from celery import chain

from onceproof import InvalidCall, NotApplied, OperationFailed, OutcomeUnknown
from support.waiting import PATIENCE, eventually


@pytest.mark.parametrize(
    ("task", "script", "state", "attempts", "effects", "raised"),
    [
        ("mail", "not_applied unreachable ok", "succeeded", 3, 1, None),
        ("mail", "unreachable", "failed", 3, 0, ConnectionRefusedError),
        ("mail", "refused", "failed", 1, 0, NotApplied),
        ("mail", "timeout ok", "outcome_unknown", 1, 1, OutcomeUnknown),
        ("pay", "timeout ok", "succeeded", 2, 2, None),
        ("pay", "timeout", "outcome_unknown", 3, 3, OutcomeUnknown),
        ("pay", "refused", "failed", 1, 0, NotApplied),
        ("pay", "timeout refused", "outcome_unknown", 2, 1, OutcomeUnknown),
        ("pay", "bug", "outcome_unknown", 1, 1, OutcomeUnknown),
        ("credit", "timeout not_applied ok", "succeeded", 3, 2, None),
        ("credit", "timeout", "failed", 3, 3, TimeoutError),
        ("credit", "bug", "failed", 1, 1, ValueError),
    ],
)
def test_each_ending_reaches_the_caller_and_the_record(
    shop, module_sandbox, task, script, state, attempts, effects, raised
):
    key, send = f"{task}:{script}", getattr(shop, task).delay
    outcome = send(script, script.split()).get(PATIENCE, propagate=False)
    assert isinstance(outcome, raised) if raised else outcome == {"attempt": attempts}
    operation = shop.once.operations.get(key)
    assert (operation.state, operation.attempt) == (state, attempts)
    assert operation.maybe_applied == (
        task != "credit" and ("timeout" in script or "bug" in script)
    )

    again = send(script, script.split()).get(PATIENCE, propagate=False)
    expected = {"succeeded": dict, "failed": OperationFailed, "outcome_unknown": OutcomeUnknown}
    assert type(again) is expected[state]
    entries = shop.ledger.entries(key)
    assert [entry["provider_key"] for entry in entries] == [operation.idempotency_key] * effects
    credits_ = module_sandbox.sql("SELECT * FROM credits WHERE id = %s", [script])
    assert task != "credit" or len(credits_) == (state == "succeeded")


def test_settling_an_unknown_stores_the_first_callers_result_and_its_chain_goes_on(shop):
    first = shop.mail.s(1, ["timeout"]).set(task_id="first").on_error(shop.on_error.s())
    last = chain(first, shop.follow.s("settled")).delay()
    with pytest.raises(OutcomeUnknown, match="TimeoutError: no reply"):
        last.get(PATIENCE)
    shop.ledger.wait_for("errback first")
    shop.once.operations.resolve(
        shop.once.operations.get("mail:1"), "applied", "on-call", {"id": 7}
    )
    shop.ledger.wait_for("followed settled")
    eventually(
        lambda: shop.app.backend.get_task_meta("first", cache=False)["result"] == {"id": 7},
        "the result",
    )
    assert shop.ledger.count("mail:1") == shop.ledger.count("followed settled") == 1


def test_run_again_keeps_the_provider_key_and_a_retry_of_a_refusal_changes_it(shop):
    operations = shop.once.operations
    shop.once.enqueue(shop.pay.s(2, ["bug", "ok"]))
    shop.once.enqueue(shop.pay.s(3, ["refused", "ok"]))
    unknown, refused = operations.wait("pay:2", PATIENCE), operations.wait("pay:3", PATIENCE)
    assert (
        operations.resolve(unknown, "run_again", by="on-call").idempotency_key
        == unknown.idempotency_key
    )
    assert operations.retry(refused).idempotency_key != refused.idempotency_key
    for key in ("pay:2", "pay:3"):
        operation = operations.wait(key, PATIENCE)
        assert (operation.state, operation.error) == ("succeeded", None)
        assert shop.ledger.entries(key)[-1]["provider_key"] == operation.idempotency_key


def test_reconcile_finds_an_effect_whose_reply_was_lost(shop):
    assert shop.wire.delay(1, ["timeout"]).get(PATIENCE) == {"found": 1}
    assert shop.ledger.count("wire:1") == shop.ledger.count("asked wire:1") == 1


def test_reconciles_not_applied_is_believed_only_after_the_settle_time(shop):
    assert shop.wire.delay(2, ["lost_request", "ok"]).get(PATIENCE) == {"attempt": 2}
    at = {event.type: event.at for event in shop.once.events.list(key="wire:2")}
    assert (at["operation.pending"] - at["operation.outcome_unknown"]).total_seconds() >= 1
    assert shop.ledger.count("wire:2") == 1


def test_callers_wait_while_reconcile_cannot_tell_until_an_hour_has_passed(
    shop, module_sandbox, parked
):
    shop.ledger.record("silent wire:3")
    first = shop.wire.delay(3, ["timeout"])
    shop.ledger.wait_for("asked wire:3", 2)
    duplicate = shop.wire.delay(3, ["timeout"])
    parked(1, "wire:3")
    with pytest.raises(TimeoutError):
        shop.once.operations.wait("wire:3", 0)
    assert shop.once.operations.get("wire:3").state == "outcome_unknown"
    assert not first.ready()
    module_sandbox.sql(
        "UPDATE {schema}.operations SET unknown_since = now() - interval '2 h' WHERE key = 'wire:3'"
    )
    for result in (first, duplicate):
        with pytest.raises(OutcomeUnknown):
            result.get(PATIENCE)


def test_cancel_ends_what_waits_and_only_asks_what_runs(shop, reaches):
    operations = shop.once.operations
    delayed = shop.once.enqueue(shop.charge.s("later").set(countdown=3600))
    assert operations.cancel(delayed.key, by="on-call").state == "cancelled"
    with pytest.raises(OperationFailed) as refusal:
        shop.app.AsyncResult(delayed.task_id).get(PATIENCE)
    assert refusal.value.state == "cancelled"

    shop.watch.delay(1)
    shop.ledger.wait_for("watching 1")
    assert operations.cancel("watch:1", by="on-call").state == "running"
    reaches("watch:1", "cancelled")
    asked = shop.once.events.list(key="watch:1")[2]
    assert (asked.type, asked.data["by"]) == ("operation.cancel_requested", "on-call")

    with shop.ledger.hold("after charge:finishes") as gate:
        result = shop.charge.delay("finishes")
        gate.wait_for_arrival()
        operations.cancel("charge:finishes")
    assert result.get(PATIENCE)
    assert operations.cancel("charge:finishes").state == "succeeded"


def test_a_rerun_of_steps_replays_those_that_finished(shop):
    assert (
        shop.ship.delay(1, ["timeout", "ok"], ["not_applied", "ok"]).get(PATIENCE)
        == [{"attempt": 2}] * 2
    )
    label, notify = shop.ledger.entries("ship:1#label"), shop.ledger.entries("ship:1#notify")
    assert (len(label), len(notify)) == (2, 1)
    assert label[0]["provider_key"] == label[1]["provider_key"] != notify[0]["provider_key"]


@pytest.mark.parametrize("swallows", [False, True])
def test_an_unknown_step_holds_its_parent_until_it_is_settled(shop, swallows):
    operations, key = shop.once.operations, f"ship:{swallows}"
    with pytest.raises(OutcomeUnknown, match="#notify"):
        shop.ship.delay(swallows, notify=["timeout"], swallows=swallows).get(PATIENCE)
    with pytest.raises(InvalidCall, match="Settle the step"):
        operations.resolve(operations.get(key), "run_again", by="on-call")
    operations.resolve(operations.get(f"{key}#notify"), "applied", by="on-call", result="sent")
    assert operations.wait(key, PATIENCE).result == [{"attempt": 1}, "sent"]
    assert shop.ledger.count(f"{key}#label") == shop.ledger.count(f"{key}#notify") == 1


def test_a_step_that_was_not_applied_fails_its_parent_and_a_retry_runs_only_that_step(shop):
    operations = shop.once.operations
    shop.once.enqueue(shop.ship.s(2, notify=["bug", "ok"]))
    operations.wait("ship:2", PATIENCE)
    operations.resolve(operations.get("ship:2#notify"), "not_applied", by="on-call")
    failed = operations.wait("ship:2", PATIENCE)
    assert failed.state == "failed"
    operations.retry(failed)
    assert operations.wait("ship:2", PATIENCE).state == "succeeded"
    assert shop.ledger.count("ship:2#label") == 1


def test_a_steps_reconcile_is_asked_until_it_can_tell(shop, module_sandbox):
    assert shop.ship.delay(3, notify=["timeout"], reconciles=True).get(PATIENCE)[1] == {"found": 3}

    shop.ledger.record("silent ship:4#notify")
    result = shop.ship.delay(4, notify=["timeout"], reconciles=True)
    shop.ledger.wait_for("asked ship:4#notify", 3)
    assert not result.ready()
    step = shop.once.operations.get("ship:4#notify")
    shop.once.operations.resolve(step, "applied", by="on-call", result="sent")
    assert result.get(PATIENCE)[1] == "sent"
    assert shop.ledger.count("ship:4#notify") == shop.ledger.count("ship:4#label") == 1


def test_a_step_that_may_be_applied_is_not_left_behind_by_a_parent_that_stops(shop):
    with pytest.raises(OutcomeUnknown, match="#label"):
        shop.ship.delay(5, ["bug"]).get(PATIENCE)
    assert shop.once.operations.get("ship:5#label").state == "outcome_unknown"
