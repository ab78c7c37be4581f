"""`assert_crash_safe` passes tasks that keep their promise, and fails each way of breaking it."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from onceproof import Applied, InvalidCall, NotApplied, Unavailable, current_operation
from onceproof.testing import assert_crash_safe


@pytest.fixture
def sent():
    return []


def test_an_at_most_once_task_is_unknown_exactly_between_claim_and_receipt(once, sent):
    @once.task(key="mail:{n}")
    def mail(n):
        sent.append(n)

    tracer = sys.gettrace()
    line = f"before line {type(mail._get_current_object()).run.__code__.co_firstlineno + 2}"
    assert assert_crash_safe(mail.s, lambda: len(sent)) == {
        "before the claim": "succeeded",
        "before the body": "outcome_unknown",
        f"{line} of test_crashes.py": "outcome_unknown",
        "after the body": "outcome_unknown",
        "after the receipt": "succeeded",
        "after the result was stored": "succeeded",
    }
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("options", [{}, {"batch": 10}, {"review": True}])
def test_a_task_that_passes_its_key_on_always_succeeds(once, options):
    charges = set()

    @once.task(key="charge:{n}", effect="idempotent", **options)
    def charge(n):
        charges.add(current_operation().idempotency_key)

    assert set(assert_crash_safe(charge.s, lambda: len(charges)).values()) == {"succeeded"}


def test_a_crash_is_only_an_outage_to_other_threads(once, sent):
    met = set()

    def look_from_another_thread():
        with ThreadPoolExecutor() as threads:
            met.add(type(threads.submit(once.operations.get, "mail:1").exception()))

    @once.task(key="mail:{n}")
    def mail(n):
        try:
            sent.append(n)
        finally:
            look_from_another_thread()

    assert_crash_safe(mail.s, lambda: len(sent))
    assert met == {type(None), Unavailable}


def test_a_false_claim_to_be_idempotent_is_explained(once, sent):
    @once.task(name="charge", key="charge:{n}", effect="idempotent")
    def charge(n):
        sent.append(n)

    with pytest.raises(AssertionError) as failure:
        assert_crash_safe(charge.s, lambda: len(sent))
    assert str(failure.value).splitlines()[:2] == [
        "charge is not crash-safe:",
        "  a crash after the body: the effect happened 2 times",
    ]
    assert "current_operation().idempotency_key" in str(failure.value)


def test_sending_and_then_noting_it_is_caught_between_the_two(once, sent):
    noted = set()

    @once.task(key="mail:{n}", effect="idempotent")
    def mail(n):
        if n not in noted:
            sent.append(n)
            noted.add(n)

    with pytest.raises(AssertionError, match=r"before line \d+ of test_crashes.py: .* 2 times"):
        assert_crash_safe(mail.s, lambda: len(sent))


def test_noting_and_then_sending_is_caught_inside_a_named_function(once, sent):
    noted = set()

    def send(n):
        if n not in noted:
            noted.add(n)
            sent.append(n)

    @once.task(key="mail:{n}", effect="idempotent", autoretry_for=(TimeoutError,))
    def mail(n):
        send(n)

    with pytest.raises(AssertionError, match="succeeded, and the effect never happened"):
        assert_crash_safe(mail.s, lambda: len(sent), inside=[send])


def test_a_transactional_write_is_rolled_back_and_an_outside_effect_is_not(
    once, module_sandbox, sent
):
    module_sandbox.sql("CREATE TABLE credits (n int)")

    @once.task(key="credit:{n}", effect="transactional")
    def credit(n):
        current_operation().session.execute(text("INSERT INTO credits VALUES (:n)"), {"n": n})
        sent.append(n)

    def count():
        return {"rows": module_sandbox.sql("SELECT count(*) FROM credits")[0][0], "mail": len(sent)}

    with pytest.raises(AssertionError, match="before the commit: mail happened 2 times") as failure:
        assert_crash_safe(credit.s, count)
    assert "rows" not in str(failure.value)


def test_each_step_is_crashed_and_no_ending_is_written_by_the_dying_attempt(once):
    effects = Counter()
    labels = set()

    @once.task(key="ship:{n}", effect="steps")
    def ship(n):
        op = current_operation()
        op.step("label", lambda step: labels.add(step.idempotency_key), effect="idempotent")
        op.step("mail", lambda step: effects.update(["mail"]))

    states = assert_crash_safe(ship.s, lambda: {"label": len(labels), **effects})
    assert states["after the body of the step 'label'"] == "succeeded"
    assert states["after the body of the step 'mail'"] == "outcome_unknown"
    assert states["after the receipt of the step 'mail'"] == "succeeded"
    errors = [event.data.get("error") or "" for event in once.events.list(limit=1000)]
    assert any("made to crash" in error for error in errors)
    assert not any("Death" in error for error in errors)


@pytest.mark.parametrize("is_honest", [True, False])
def test_reconcile_is_put_to_the_test(once, sent, is_honest):
    def look(n):
        if is_honest and n in sent:
            return Applied()
        raise NotApplied("not there")

    @once.task(key="wire:{n}", reconcile=look)
    def wire(n):
        sent.append(n)

    if is_honest:
        assert set(assert_crash_safe(wire.s, lambda: len(sent)).values()) == {"succeeded"}
    else:
        with pytest.raises(AssertionError, match=r"(?s)2 times.*reconcile"):
            assert_crash_safe(wire.s, lambda: len(sent))


def test_a_check_that_could_not_fail_is_refused(once, sent):
    @once.task(key="mail:{n}")
    def mail(n):
        sent.append(1 / n)

    with pytest.raises(AssertionError, match="happened 0 times by `count`"):
        assert_crash_safe(mail.s, lambda: 0)
    with pytest.raises(AssertionError, match="happened 0 times by `count`"):
        assert_crash_safe(lambda n: mail.s(n + 10), dict)
    with pytest.raises(AssertionError, match=r"ended outcome_unknown .*ZeroDivisionError"):
        assert_crash_safe(lambda n: mail.s(0), lambda: len(sent))
    with pytest.raises(InvalidCall, match="'mail:99' is in use already"):
        assert_crash_safe(lambda n: mail.s(99), lambda: len(sent))
    with pytest.raises(InvalidCall, match="whole number"):
        assert_crash_safe(lambda n: mail.s(n + 20), lambda: sent)
    with pytest.raises(InvalidCall, match="two functions"):
        assert_crash_safe(mail.s(7), lambda: len(sent))
