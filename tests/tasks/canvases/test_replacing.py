"""`replace()` ends an operation with a receipt, and hands its id and followers on."""

import pytest
from celery import chord, group

from onceproof.testing import assert_crash_safe, drain

REPLACEMENTS = {
    "guarded": (lambda m: m.add.s(1, 2), 3),
    "keyed": (lambda m: m.fetch.s("a", 3), 3),
    "plain": (lambda m: m.plain.s(3), 3),
    "chain": (lambda m: m.add.s(1, 1) | m.add.s(1), 3),
    "group": (lambda m: group(m.add.s(1, 1), m.add.s(1, 2)), [2, 3]),
    "again": (lambda m: m.become.s(signature=m.add.s(1, 2)), 3),
}


@pytest.mark.parametrize("kind", REPLACEMENTS)
def test_a_replacement_takes_over_the_id_the_link_and_the_place_in_a_chord(mill, kind):
    make, value = REPLACEMENTS[kind]
    member = mill.become.s(signature=make(mill)).set(task_id="first", link=mill.alarm.s())
    result = chord([member, mill.add.s(0, 0)])(mill.total.s())
    drain()
    assert (result.get(), mill.app.AsyncResult("first").get()) == ([value, 0], value)
    assert (mill.runs("alarm"), len(mill.runs("total"))) == ([(value,)], 1)
    assert mill.once.operations.get("first").result == {"onceproof_replaced": "first"}


def test_a_duplicate_of_a_replaced_operation_gets_its_receipt(mill):
    @mill.once.task(name="route", key="route:{order}", bind=True)
    def route(self, order):
        raise self.replace(mill.add.s(order, 1))

    first, second = route.delay(1), route.delay(1)
    drain()
    assert (first.get(), second.get()) == (2, {"onceproof_replaced": first.id})
    assert mill.ran == [("add", 1, 1)]


@pytest.mark.parametrize("effect", ["idempotent", "transactional", "steps"])
def test_a_replacement_is_sent_once_through_a_crash_at_any_point(mill, effect):
    @mill.once.task(name="route", key="route:{order}", effect=effect, bind=True)
    def route(self, order):
        raise self.replace(mill.add.s(1, 1))

    assert set(assert_crash_safe(route.s, lambda: len(mill.ran)).values()) == {"succeeded"}


def test_a_call_cannot_be_replaced_by_itself(mill):
    @mill.once.task(name="loop", key="loop:{n}", effect="transactional", bind=True)
    def loop(self, n):
        raise self.replace(loop.s(n))

    loop.delay(1)
    [operation] = drain()
    assert (operation.state, "same key" in operation.error) == ("failed", True)
