"""Direct calls and eager mode pass through the same guard, with no worker."""

import threading

import pytest
from celery.exceptions import Ignore
from sqlalchemy import text

from onceproof import (
    InvalidCall,
    KeyConflict,
    NotApplied,
    NotFound,
    OperationFailed,
    OutcomeUnknown,
    SetupError,
    StaleDecision,
    current_operation,
)


@pytest.fixture(scope="module")
def shop(module_sandbox):
    module_sandbox.sql("CREATE TABLE credits (id text UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    return module_sandbox.load("apps.shop")


@pytest.fixture
def guarded(shop):
    def define(function, **options):
        name = function.__name__ = f"task_{len(shop.app.tasks)}"
        return shop.once.task(name=name, key=f"{name}:{{order}}", **options)(function)

    return define


def state_of(shop, task):
    [operation] = shop.once.operations.list(task=task.name)
    return operation.state


def test_a_direct_call_an_eager_call_and_an_enqueue_share_one_effect(shop, module_sandbox):
    receipt = {"order": 1, "cents": 100}
    assert shop.charge(1) == shop.charge.apply([1]).get() == receipt
    assert shop.once.enqueue(shop.charge.s(1)).result == receipt
    assert shop.ledger.count("charge:1") == 1
    assert module_sandbox.sql("SELECT * FROM {schema}.outbox WHERE key = 'charge:1'") == []
    with pytest.raises(KeyConflict):
        shop.charge(1, 9)


def test_a_direct_call_waits_for_the_running_attempt(shop):
    results = []
    callers = [threading.Thread(target=lambda: results.append(shop.charge(2))) for _ in range(3)]
    with shop.ledger.hold("before charge:2") as gate:
        for caller in callers:
            caller.start()
        gate.wait_for_arrival()
    for caller in callers:
        caller.join()
    assert results == [{"order": 2, "cents": 100}] * 3
    assert shop.ledger.count("charge:2") == 1


def test_eager_mode_retries_at_once_and_a_direct_call_never(shop):
    assert shop.pay.apply([1, ["timeout", "not_applied", "ok"]]).get() == {"attempt": 3}
    with pytest.raises(NotApplied):
        shop.pay(2, ["not_applied", "ok"])
    with pytest.raises(OutcomeUnknown, match="TimeoutError"):
        shop.pay(3, ["timeout", "ok"])


def test_a_direct_call_raises_while_a_review_is_open_and_runs_what_was_approved(shop):
    with pytest.raises(OperationFailed, match="awaits review") as refusal:
        shop.refund(1, note="as shown")
    assert refusal.value.state == "awaiting_review"
    shop.once.reviews.approve("refund:1", 1, by="on-call")
    shop.refund(1, note="changed afterwards")
    assert [entry["note"] for entry in shop.ledger.entries("note 1")] == ["as shown"]


def test_the_key_is_fixed_before_the_body_can_change_its_arguments(shop, guarded):
    task = guarded(lambda order, items: items.pop())
    assert task(1, [1, 2]) == task(1, [1, 2]) == 2


def test_a_task_that_calls_itself_is_refused_rather_than_left_waiting(shop, guarded):
    task = guarded(lambda order: task(order=order))
    with pytest.raises(OutcomeUnknown, match="calls itself"):
        task(1)
    countdown = guarded(lambda order: order and countdown(order - 1) + 1)
    assert countdown.apply([2]).get() == 2
    assert len(shop.once.operations.list(task=countdown.name)) == 3


@pytest.mark.parametrize("result", [object(), "x" * 2**20, {1j: 1}], ids=["object", "large", "key"])
def test_a_result_that_cannot_be_kept_still_ends_succeeded(shop, guarded, result):
    task = guarded(lambda order: result)
    assert list(task(1)) == list(task(1)) == ["onceproof_omitted"]
    assert state_of(shop, task) == "succeeded"


def test_no_byte_in_a_result_or_an_error_keeps_the_ending_from_being_written(shop, guarded):
    awkward = "\0 \ud800 %s \\u0000"
    returns = guarded(lambda order: [awkward, b"\xff\0"])
    assert returns(1) == returns(1) == [awkward, b"\xff\0"]

    def fail(order):
        raise NotApplied(awkward, retry=False)

    fails = guarded(fail)
    with pytest.raises(NotApplied):
        fails(1)
    assert state_of(shop, fails) == "failed"


def test_celerys_own_exceptions_are_endings_like_any_other(shop, guarded):
    def ignore(order):
        raise Ignore

    with pytest.raises(OutcomeUnknown):
        guarded(ignore)(1)
    with pytest.raises(OperationFailed):
        guarded(ignore, effect="transactional")(1)


def test_retry_cannot_change_the_fingerprint_but_can_change_ignored_arguments(shop, guarded):
    def body(self, order, cents, trace=None, change=None):
        if self.request.retries == 0:
            raise self.retry(args=[order], kwargs={"cents": cents, "change": change, **change})
        return "done"

    task = guarded(body, bind=True, effect="transactional", ignore_args=["trace"])
    assert task.apply([1, 5], {"change": {"trace": "b"}}).get() == "done"
    with pytest.raises(KeyConflict, match="cannot change cents"):
        task.apply([2, 5], {"change": {"cents": 9}}).get()


def insert(order):
    current_operation().session.execute(text("INSERT INTO credits VALUES (:id)"), {"id": order})


def test_a_failure_at_commit_takes_the_receipt_with_it(shop, guarded, module_sandbox):
    task = guarded(lambda order: [insert(order), insert(order)], effect="transactional")
    with pytest.raises(Exception, match="duplicate key"):
        task("twice")
    assert state_of(shop, task) == "failed"
    assert module_sandbox.sql("SELECT * FROM credits WHERE id = 'twice'") == []


@pytest.mark.parametrize("escape", ["commit", "rollback"])
def test_a_body_cannot_end_the_transaction_apart_from_its_receipt(
    shop, guarded, module_sandbox, escape
):
    def body(order):
        insert(order)
        getattr(current_operation().session.connection(), escape)()

    task = guarded(body, effect="transactional")
    with pytest.raises(Exception):  # noqa: B017, PT011
        task(escape)
    assert state_of(shop, task) == "failed"
    assert module_sandbox.sql("SELECT * FROM credits WHERE id = %s", [escape]) == []


def test_a_transactional_body_enqueues_with_its_receipt_or_not_at_all(shop, guarded):
    def body(order):
        shop.once.enqueue(shop.charge.s(order), session=current_operation().session)
        assert order == "kept"

    task = guarded(body, effect="transactional")
    task("kept")
    with pytest.raises(AssertionError):
        task("undone")
    assert shop.once.operations.get("charge:kept")
    assert not shop.once.operations.get("charge:undone")


def test_what_an_effect_does_not_offer_is_a_clear_error(guarded):
    with pytest.raises(NotFound):
        current_operation()
    with pytest.raises(OutcomeUnknown, match='effect="transactional"'):
        guarded(lambda order: current_operation().session)(1)
    with pytest.raises(SetupError, match='effect="steps"'):
        guarded(lambda order: current_operation().step("a", print), effect="transactional")(1)


def test_a_step_name_used_twice_is_an_error(shop, guarded):
    def body(order):
        for _ in range(2):
            current_operation().step("mail", lambda step: shop.ledger.record("twice"))

    with pytest.raises(InvalidCall, match="used twice"):
        guarded(body, effect="steps")(1)
    assert shop.ledger.count("twice") == 1


def test_decisions_need_the_snapshot_that_is_still_true(shop):
    operations = shop.once.operations
    with pytest.raises(OutcomeUnknown):
        shop.mail(1, ["timeout"])
    seen = operations.get("mail:1")
    with pytest.raises(InvalidCall, match="Operation"):
        operations.resolve("mail:1", "applied", by="on-call")
    with pytest.raises(InvalidCall, match="applied, not_applied, run_again"):
        operations.resolve(seen, "done", by="on-call")
    with pytest.raises(InvalidCall, match="serialised"):
        operations.resolve(seen, "applied", by="on-call", result=object())
    with pytest.raises(StaleDecision):
        operations.retry(seen)
    assert operations.resolve(seen, "not_applied", by="on-call").state == "failed"
    with pytest.raises(StaleDecision):
        operations.resolve(seen, "applied", by="support")
    assert shop.once.events.list(key="mail:1")[-1].data["by"] == "on-call"
    with pytest.raises(NotFound):
        operations.cancel("mail:never")


def test_not_applied_from_an_inner_operation_does_not_run_the_outer_again(shop, guarded):
    def outer(order):
        shop.ledger.record("outer effect")
        shop.mail(order, ["not_applied"])

    with pytest.raises(OutcomeUnknown, match="NotApplied"):
        guarded(outer).apply(["inner"]).get()
    assert shop.ledger.count("outer effect") == 1


def test_a_returned_async_result_is_kept_as_celery_keeps_it(shop, guarded):
    def spawn(order):
        return shop.app.AsyncResult("child")

    task = guarded(spawn)
    task(1)
    assert task(1) == [["child", None], None]
