"""`replace()` ends an operation with a receipt, and hands its id and followers on."""

from collections import Counter

import pytest
from celery import chord, group
from celery.exceptions import ChordError

from onceproof import NotApplied, OperationFailed, current_operation
from onceproof.testing import assert_crash_safe, drain
from support.sending import straight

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


FAILING = {
    "refused": lambda m: m.shaky.s("always"),
    "refused in a chain": lambda m: m.shaky.s("always") | m.plain.s(),
    "refused in a group": lambda m: group(m.shaky.s("always"), m.add.s(1, 1)),
    "plain raises": lambda m: m.app.signature("boom"),
}
UNRECORDED = {"plain raises in a chain": lambda m: m.app.signature("boom") | m.add.s(1)}


@pytest.fixture
def route(mill, monkeypatch):
    """Its replacement starts late, so a duplicate has to wait for it."""
    monkeypatch.setattr("onceproof.tasks.sending.lost_results._BETWEEN_LOOKS", 0)
    ways = {name: make for name, (make, _) in REPLACEMENTS.items()} | FAILING | UNRECORDED

    @mill.app.task(name="boom", shared=False)
    def boom():
        raise ValueError("closed")

    @mill.once.task(name="route", key="route:{how}", bind=True)
    def route(self, how):
        mill.ran.append(("route", how))
        raise self.replace(ways[how](mill).set(countdown=1))

    return route


def lose(mill, *results):
    backend = mill.app.backend
    for result in results:
        backend.delete(backend.get_key_for_task(result.id))
    again = [mill.app.AsyncResult(result.id) for result in results]
    assert [each.ready() for each in again] == [True] * len(again)
    return again


FOLLOWED = {
    "alone": lambda m, head: head.on_error(m.alarm.s()),
    "link": lambda m, head: head.set(link=m.total.s()).on_error(m.alarm.s()),
    "chain": lambda m, head: (head | m.total.s()).on_error(m.alarm.s()),
    "chord": lambda m, head: chord([head, m.add.s(0, 0)], m.total.s().on_error(m.alarm.s())),
    "immutable": lambda m, head: chord([head, m.add.s(0, 0)], m.total.si(0).on_error(m.alarm.s())),
    "mixed": lambda m, head: chord([head, m.plain.s(0)], m.total.s().on_error(m.alarm.s())),
}


BODY_GETS = {"alone": [], "link": [3], "chain": [3], "immutable": [0]}


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("kind", FOLLOWED)
def test_what_follows_a_duplicate_gets_the_replacements_result_once(mill, route, kind, waits):
    route.delay("guarded")
    if waits:
        drain()
    FOLLOWED[kind](mill, route.s("guarded")).delay()
    drain()
    assert [given for (given,) in mill.runs("total")] == BODY_GETS.get(kind, [[3, 0]])
    assert (mill.runs("alarm"), len(mill.runs("route")), mill.runs("add").count((1, 2))) == (
        [],
        1,
        1,
    )


@pytest.mark.parametrize("kind", FOLLOWED)
def test_only_errbacks_follow_a_duplicate_if_the_replacement_fails(mill, route, kind):
    route.delay("refused")
    second = FOLLOWED[kind](mill, route.s("refused")).delay()
    drain()
    assert (mill.runs("total"), len(mill.runs("alarm"))) == ([], 1)
    with pytest.raises((OperationFailed, ChordError), match="closed"):
        mill.app.AsyncResult(second.id).get(timeout=30)


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_every_caller_gets_the_replacements_result_whatever_the_backend_loses(mill, route, how):
    value = REPLACEMENTS[how][1]
    sent = [route.delay(how), route.delay(how), straight(route.s(how))]
    drain()
    assert [each.get(timeout=30) for each in sent] == [value] * 3
    assert [each.get(timeout=30) for each in lose(mill, *sent)] == [value] * 3
    assert (route(how), len(mill.runs("route"))) == (value, 1)
    events = [event.type for event in mill.once.events.list(key=f"route:{how}")]
    assert events.count("operation.replayed") == 3  # however long they have waited


@pytest.mark.parametrize("how", [*FAILING, *UNRECORDED])
def test_every_caller_learns_that_the_replacement_has_failed(mill, route, how):
    first, second = route.delay(how), route.delay(how)
    drain(seconds=600)
    for result in [second] if how in UNRECORDED else [second, *lose(mill, first, second)]:
        with pytest.raises(OperationFailed, match="closed"):
            result.get(timeout=30)


def test_a_duplicate_is_not_told_of_an_attempt_that_failed_before_the_replacement(mill):
    @mill.once.task(name="route", key="route:{n}", bind=True)
    def route(self, n):
        if current_operation().attempt == 1:
            raise NotApplied("closed", retry=False)
        raise self.replace(mill.add.s(1, 2).set(countdown=2))

    route.delay(1)
    drain()
    mill.retry("route:1")
    second = route.delay(1)
    drain()
    assert second.get(timeout=30) == 3


def test_a_duplicate_gives_up_on_a_replacement_of_which_nothing_is_heard(mill, route, monkeypatch):
    monkeypatch.setattr("onceproof.jobs.execution.replaced._LONGEST_WAIT", 1)
    first = route.delay("plain raises in a chain")
    drain()
    mill.app.backend.delete(mill.app.backend.get_key_for_task(first.id))
    second = route.delay("plain raises in a chain")
    drain()
    with pytest.raises(OperationFailed, match=first.id):
        second.get(timeout=30)


def test_a_direct_duplicate_does_not_wait_for_the_replacement(mill):
    @mill.once.task(name="route", key="route:{n}", bind=True)
    def route(self, n):
        raise self.replace(mill.add.s(1, 2).set(countdown=3600))

    first = route.delay(1)
    drain(seconds=0)
    with pytest.raises(OperationFailed, match=first.id):
        route(1)


def counts_given(mill):
    return [{state: n for state, n in counts.items() if n} for (counts,) in mill.runs("total")]


@pytest.mark.parametrize("joins_late", [False, True])
def test_a_named_group_waits_for_each_replacement_and_counts_its_outcome(mill, route, joins_late):
    calls = [route.s(how) for how in [*REPLACEMENTS, *FAILING, *UNRECORDED]]
    if joins_late:
        mill.once.enqueue_many(calls)
        drain(seconds=0)
    mill.once.enqueue_many(calls, group="all", then=mill.total.s())
    drain(seconds=600)
    mill.once.enqueue_many(calls, group="all", then=mill.total.s())  # a repeat changes nothing
    assert counts_given(mill) == [{"succeeded": 6, "failed": 5}]
    assert +Counter(mill.once.groups.get("all").counts) == {"succeeded": 6, "failed": 5}


UNKNOWN = {
    "alone": (lambda m: m.shaky.s("unknown"), "outcome_unknown"),
    "in a chain": (lambda m: m.shaky.s("unknown") | m.add.s(1).set(countdown=60), "pending"),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_an_unknown_replacement_holds_its_group_until_it_is_settled(mill, kind):
    make, state = UNKNOWN[kind]
    mill.once.enqueue_many([mill.become.s(signature=make(mill))], group="g", then=mill.total.s())
    drain(seconds=2)
    assert (+Counter(mill.once.groups.get("g").counts), mill.runs("total")) == ({state: 1}, [])
    mill.settle("shaky:unknown", 7)
    drain()
    assert (counts_given(mill), mill.ran[-1][0]) == ([{"succeeded": 1}], "total")


def test_cancelling_the_wait_for_a_replacement_lets_its_group_end(mill):
    member = mill.become.s(signature=mill.plain.s(1).set(countdown=3600))
    mill.once.enqueue_many([member], group="g", then=mill.total.s())
    [waiter] = [each for each in drain(seconds=1) if each.task == "onceproof.await_replacement"]
    mill.once.operations.cancel(waiter.key)
    drain(seconds=0)
    assert counts_given(mill) == [{"cancelled": 1}]


def test_a_group_follows_a_replacement_that_had_already_replaced_itself(mill, route):
    route.delay("refused")
    drain()
    member = mill.become.s(signature=route.s("refused"))
    mill.once.enqueue_many([member], group="g", then=mill.total.s())
    drain()
    assert counts_given(mill) == [{"failed": 1}]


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
