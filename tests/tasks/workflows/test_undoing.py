"""Finished steps are taken back, in reverse and once each; and nothing is undone on a guess."""

import asyncio

import pytest
from celery import chord

from onceproof import (
    Applied,
    InvalidCall,
    NotApplied,
    OperationFailed,
    OutcomeUnknown,
    StaleDecision,
    current_operation,
)
from onceproof.testing import assert_crash_safe, drain

UNDONE = ["reserve", "charge", ("refund", "charge-id"), ("release", "reserve-id")]


def refused():
    return NotApplied("no", retry=False)


@pytest.fixture
def checkout(once, provider):
    @once.task(key="checkout:{n}", effect="steps", max_retries=1)
    def checkout(n, ship=None, waits=False):
        op = current_operation()
        op.step("reserve", provider.reserve, effect="idempotent", undo=provider.release)
        op.step("charge", provider.charge, undo=provider.refund)
        if waits:
            op.wait_for("paid")
        op.step("ship", provider.ship, **(ship or {}))

    return checkout


@pytest.mark.parametrize("errors", [[refused()], [NotApplied("closed"), NotApplied("closed")]])
def test_failure_for_good_undoes_the_finished_steps_in_reverse(once, checkout, provider, errors):
    provider.fails["ship"] = list(errors)
    first = checkout.delay(1)
    drain()
    assert (provider.applied, provider.calls.count("ship")) == (UNDONE, len(errors))
    aborted = once.operations.get("checkout:1")
    assert (aborted.state, aborted.error) == ("aborted", f"NotApplied: {errors[0]}")
    with pytest.raises(NotApplied):
        first.get(5)
    duplicate = checkout.delay(1)
    drain()
    with pytest.raises(OperationFailed, match="aborted"):
        duplicate.get(5)
    with pytest.raises(StaleDecision):
        once.operations.retry(aborted)
    with pytest.raises(InvalidCall, match="aborted"):
        once.operations.retry(once.operations.get("checkout:1#ship"))


def test_failure_that_is_retried_undoes_nothing(checkout, provider, state):
    provider.fails["ship"] = [NotApplied("closed")]
    checkout.delay(1)
    drain()
    assert (state("checkout:1"), provider.applied) == ("succeeded", ["reserve", "charge", "ship"])


def test_failure_with_nothing_to_undo_is_failed(checkout, provider, state):
    provider.fails["reserve"] = [refused()]
    checkout.delay(1)
    drain()
    assert (state("checkout:1"), provider.applied) == ("failed", [])


def test_direct_call_is_undone_before_it_raises(checkout, provider):
    provider.fails["ship"] = [refused()]
    with pytest.raises(NotApplied):
        checkout(1)
    assert provider.applied == UNDONE


@pytest.mark.parametrize("how", ["cancel", "revoke"])
def test_cancel_of_a_waiting_workflow_undoes_it(once, checkout, provider, state, how):
    result = checkout.delay(1, waits=True)
    drain()
    result.revoke() if how == "revoke" else once.operations.cancel("checkout:1")
    drain()
    assert (state("checkout:1"), provider.applied) == ("aborted", UNDONE)
    assert result.ready()
    assert not result.successful()


def test_cancel_between_steps_starts_no_other_and_is_never_unknown(once, provider, state):
    @once.task(key="job:{n}", effect="steps")
    def job(n):
        op = current_operation()
        if n > 1:
            op.step("first", provider.first)
        if n > 0:
            once.operations.cancel(op.key)
        op.wait_for("go") if n == 0 else op.step("second", provider.second)

    for n in range(3):
        job.delay(n)
    drain()
    once.operations.cancel("job:0")
    assert [state(f"job:{n}") for n in range(3)] == ["cancelled", "cancelled", "aborted"]
    assert provider.applied == ["first"]


@pytest.mark.parametrize(
    "ship", [{}, {"effect": "idempotent"}, {"effect": "idempotent", "key_window": None}]
)
@pytest.mark.parametrize("outcome", ["applied", "not_applied"])
def test_step_that_may_be_applied_is_settled_before_anything_is_undone(
    checkout, provider, state, settle, ship, outcome
):
    provider.fails["ship"] = [TimeoutError()]
    checkout.delay(1, ship)
    drain()
    assert state("checkout:1") == state("checkout:1#ship") == "outcome_unknown"
    assert provider.applied == ["reserve", "charge"]
    settle("checkout:1#ship", outcome)
    drain()
    assert (state("checkout:1"), provider.applied) == (
        ("succeeded", UNDONE[:2]) if outcome == "applied" else ("aborted", UNDONE)
    )


@pytest.mark.parametrize("settled_by", ["a person", "reconcile"])
def test_cancel_waits_for_an_unknown_step_and_then_undoes_it_too(
    once, provider, state, settle, settled_by
):
    found = []

    @once.task(key="pay:{n}", effect="steps")
    def pay(n):
        op = current_operation()
        asks = {"reconcile": lambda: next(iter(found), None)} if settled_by == "reconcile" else {}
        op.step("charge", provider.charge, undo=provider.refund, **asks)
        op.step("ship", provider.ship)

    provider.fails["charge"] = [TimeoutError()]
    pay.delay(1)
    drain(seconds=1)
    once.operations.cancel("pay:1")
    drain(seconds=100)
    assert (state("pay:1"), provider.applied) == ("outcome_unknown", [])
    if settled_by == "reconcile":
        found.append(Applied("found"))
    else:
        settle("pay:1#charge", "applied", result="found")
    drain()
    assert (state("pay:1"), provider.applied) == ("aborted", [("refund", "found")])


@pytest.mark.parametrize(
    ("error", "is_left"), [(TimeoutError(), "outcome_unknown"), (refused(), "failed")]
)
@pytest.mark.parametrize("decision", ["applied", "not_applied", "run_again"])
def test_undo_that_fails_or_is_unknown_waits_for_a_person_and_then_the_rest_go_on(
    once, checkout, provider, state, settle, error, is_left, decision
):
    provider.fails |= {"ship": [refused()], "refund": [error]}
    result = checkout.delay(1)
    drain()
    assert (state("checkout:1"), state("checkout:1#charge#undo")) == ("outcome_unknown", is_left)
    assert provider.applied == ["reserve", "charge"]
    with pytest.raises(OutcomeUnknown, match="charge#undo"):
        result.get(5)
    with pytest.raises(StaleDecision, match="being undone"):
        once.operations.signal("checkout:1", "paid")
    with pytest.raises(InvalidCall, match="gone on without it"):
        once.operations.retry(once.operations.get("checkout:1#ship"))
    settle("checkout:1#charge#undo", decision)
    drain()
    assert state("checkout:1") == "aborted"
    assert provider.applied == [it for it in UNDONE if decision == "run_again" or it != UNDONE[2]]


@pytest.mark.parametrize("key", ["checkout:1", "checkout:1#charge#undo"])
def test_retry_after_a_failed_undo_goes_on_undoing_and_never_ships(
    once, checkout, provider, state, key
):
    provider.fails |= {"ship": [refused()], "refund": [refused()]}
    checkout.delay(1)
    drain()
    once.operations.retry(once.operations.get(key))
    drain()
    assert (state("checkout:1"), provider.applied) == ("aborted", UNDONE)


def test_undo_is_retried_with_its_steps_options_under_a_provider_key_of_its_own(once, state):
    keys = []

    def refund(step, result):
        keys.append(step.idempotency_key)
        if len(keys) < 7:
            raise TimeoutError

    @once.task(key="pay:{n}", effect="steps", max_retries=0)
    def pay(n):
        current_operation().step(
            "charge",
            lambda step: keys.append(step.idempotency_key),
            effect="idempotent",
            undo=refund,
            autoretry_for=(TimeoutError,),
            max_retries=5,
        )
        raise ValueError("a bug")

    result = pay.delay(1)
    drain()
    assert (state("pay:1"), len(keys), len(set(keys))) == ("aborted", 7, 2)
    with pytest.raises(ValueError, match="a bug"):
        result.get(5)


def test_undo_is_never_given_a_placeholder(once, provider, state):
    @once.task(key="pay:{n}", effect="steps")
    def pay(n):
        current_operation().step("charge", lambda _: object(), undo=provider.refund)

    pay.delay(1)
    drain()
    assert (state("pay:1"), state("pay:1#charge#undo")) == ("outcome_unknown", "failed")
    assert provider.calls == []


def test_async_branches_are_all_undone(once, provider, state):
    async def take_back(step, result):
        await asyncio.sleep(0)
        provider.unbook(step, result)

    async def book(op, what, pause):
        await asyncio.sleep(pause)
        await op.step_async(what, getattr(provider, what), undo=take_back)

    @once.task(key="trip:{n}", effect="steps")
    async def trip(n):
        op = current_operation()
        pause = 0.2 * (op.attempt > 1)  # on the replay, the car's error comes first
        hotel = asyncio.create_task(book(op, "hotel", pause))
        if not pause:
            await hotel
        await asyncio.gather(hotel, book(op, "car", 0))

    provider.fails["car"] = [refused()]
    trip.delay(1)
    drain()
    assert (state("trip:1"), provider.applied) == ("aborted", ["hotel", ("unbook", "hotel-id")])


def test_aborted_member_ends_its_group_and_fails_its_chord(once, checkout, provider):
    @once.task
    def after(counts):
        return counts

    provider.fails["ship"] = [refused(), refused()]
    once.enqueue_many([checkout.s(1)], group="orders", then=after.s())
    whole = chord([checkout.s(2)], after.s())()
    drain()
    group = once.groups.get("orders")
    assert once.operations.get(group.then_key).result["aborted"] == group.ended == 1
    assert whole.failed()


@pytest.mark.parametrize("is_careful", [True, False])
def test_assert_crash_safe_crashes_undos_too(once, is_careful):
    charges, refunds = set(), []

    def refund(step, _charge):
        if not is_careful or step.idempotency_key not in refunds:
            refunds.append(step.idempotency_key)

    @once.task(key="pay:{n}", effect="steps")
    def pay(n):
        op = current_operation()
        op.step("charge", lambda step: charges.add(n), effect="idempotent", undo=refund)
        if not op.wait_for("paid"):
            raise refused()

    def check():
        return assert_crash_safe(
            pay.s,
            lambda: {"charge": len(charges), "refund": len(refunds), "ship": 0},
            signals={"paid": False},
        )

    if is_careful:
        assert check()["after the body of the step 'charge#undo'"] == "aborted"
    else:
        with pytest.raises(AssertionError, match=r"charge#undo.*refund happened 2 times"):
            check()


def test_body_that_looks_at_cancel_requested_is_still_undone(once, provider, state):
    @once.task(key="seats:{n}", effect="steps")
    def seats(n):
        op = current_operation()
        for seat in range(3):
            if op.cancel_requested:
                raise NotApplied("stopped", retry=False)
            op.step(f"seat {seat}", provider.reserve, undo=provider.release)
            if seat == 1:
                op.wait_for("paid")

    seats.delay(1)
    drain()
    once.operations.cancel("seats:1")
    drain()
    assert state("seats:1") == "aborted"
    assert provider.applied == ["reserve"] * 2 + [("release", "reserve-id")] * 2


@pytest.mark.parametrize("caught", [TimeoutError, ()])
@pytest.mark.parametrize("retries", [{}, {"autoretry_for": (TimeoutError,), "max_retries": 0}])
def test_step_that_may_need_its_undo_is_settled_first(
    once, provider, state, settle, retries, caught
):
    @once.task(key="listing:{n}", effect="steps")
    def listing(n):
        op = current_operation()
        options = {"effect": "idempotent", "key_window": None, **retries}
        try:
            op.step("list", provider.publish, undo=provider.unlist, **options)
        except caught:
            op.step("apologise", provider.apologise)
        raise refused()

    provider.fails["publish"] = [TimeoutError("no reply")]
    listing.delay(1)
    drain()
    assert (state("listing:1"), provider.applied) == ("outcome_unknown", [])
    settle("listing:1#list", "applied", result="found")
    drain()
    assert (state("listing:1"), provider.applied) == ("aborted", [("unlist", "found")])


def test_assert_crash_safe_refuses_a_signal_that_nothing_waits_for(once, checkout, provider):
    with pytest.raises(AssertionError, match="never waited for 'payed'"):
        assert_crash_safe(checkout.s, lambda: provider.calls.count("ship"), signals={"payed": 1})
