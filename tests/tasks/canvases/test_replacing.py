"""`replace()` ends an operation with a receipt, and hands its id and followers on."""

import pytest
from celery import chord, group
from celery.exceptions import ChordError

from onceproof import OperationFailed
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


@pytest.fixture
def route(mill):
    @mill.once.task(name="route", key="route:{how}", bind=True)
    def route(self, how):
        raise self.replace(mill.shaky.s("always") if how == "badly" else mill.add.s(1, 1))

    return route


FOLLOWED = {
    "alone": lambda m, head: head.on_error(m.alarm.s()),
    "link": lambda m, head: head.set(link=m.total.s()).on_error(m.alarm.s()),
    "chain": lambda m, head: (head | m.total.s()).on_error(m.alarm.s()),
    "chord": lambda m, head: chord([head, m.add.s(0, 0)], m.total.s().on_error(m.alarm.s())),
    "immutable": lambda m, head: chord([head, m.add.s(0, 0)], m.total.si(0).on_error(m.alarm.s())),
    "mixed": lambda m, head: chord([head, m.plain.s(0)], m.total.s().on_error(m.alarm.s())),
}


@pytest.mark.parametrize(("how", "waits"), [("well", True), ("badly", False)])
@pytest.mark.parametrize("kind", FOLLOWED)
def test_nothing_follows_a_duplicate_of_a_replaced_operation(mill, route, kind, how, waits):
    first = route.delay(how)
    if waits:
        drain()
    second = FOLLOWED[kind](mill, route.s(how)).delay()
    drain()
    assert (mill.runs("total"), len(mill.runs("alarm"))) == ([], 1)
    with pytest.raises((OperationFailed, ChordError), match=first.id):
        mill.app.AsyncResult(second.id).get(timeout=30)
    assert first.state == ("SUCCESS" if how == "well" else "FAILURE")


def test_a_direct_duplicate_of_a_replaced_operation_names_the_id_with_the_result(route):
    first = route.delay("well")
    drain()
    with pytest.raises(OperationFailed, match=first.id):
        route("well")


def test_a_named_group_counts_a_replaced_member_and_not_its_replacement(mill, route):
    mill.once.enqueue_many([route.s("badly")], group="all", then=mill.total.s())
    drain()
    [(counts,)] = mill.runs("total")
    assert (counts["succeeded"], counts["failed"]) == (1, 0)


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
