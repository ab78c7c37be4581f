"""A follower never gets the placeholder of a result that could not be kept."""

from datetime import timedelta

import pytest
from celery import chord, group

from onceproof import InvalidCall
from onceproof.testing import drain


@pytest.fixture
def bulky(mill):
    @mill.once.task(name="bulky")
    def bulky(kind):
        return {"large": "x" * 2**21, "unserialisable": object()}[kind]

    return bulky


@pytest.mark.parametrize("kind", ["large", "unserialisable"])
def test_the_rest_of_a_chain_fails_and_says_why(mill, bulky, kind):
    result = (bulky.s(kind) | mill.total.s().on_error(mill.alarm.s()) | mill.plain.s()).delay()
    drain()
    with pytest.raises(InvalidCall, match="total needs the result of a task that succeeded"):
        result.get(timeout=10)
    assert result.parent.parent.state == "SUCCESS"
    assert mill.ran == [("alarm", result.parent.id)]


def test_a_chords_body_fails(mill, bulky):
    result = chord([mill.fetch.s("a"), bulky.s("large")], mill.total.s()).delay()
    drain()
    with pytest.raises(InvalidCall, match="the result has"):
        result.get(timeout=10)
    assert not mill.runs("total")


def test_only_the_links_that_take_the_result_are_stopped(mill, bulky):
    links = [mill.total.s(), mill.add.si(1, 2) | mill.add.s(4), group(mill.plain.s())]
    bulky.apply_async(["large"], link=links)
    drain()
    assert mill.ran == [("add", 1, 2), ("add", 3, 4)]


FOLLOWED = {
    "link": lambda m, head: head.set(link=m.total.s().on_error(m.alarm.s())),
    "chain": lambda m, head: head | m.total.s().on_error(m.alarm.s()),
    "chord": lambda m, head: chord([head, m.add.s(0, 0)], m.total.s().on_error(m.alarm.s())),
}


@pytest.mark.parametrize("kind", FOLLOWED)
def test_what_takes_the_result_of_an_erased_duplicate_fails(mill, kind):
    mill.fetch.delay("a")
    drain()
    mill.once.operations.forget("fetch:a")
    FOLLOWED[kind](mill, mill.fetch.s("a")).delay()
    drain()
    assert (mill.runs("total"), len(mill.runs("alarm")), len(mill.runs("fetch"))) == ([], 1, 1)


def test_a_pruned_result_stops_only_the_followers_that_take_it(mill):
    mill.fetch.delay("a")
    drain()
    retention = mill.once._runtime.retention
    list(retention.prune(mill.once.operations.get("fetch:a").updated_at + timedelta(hours=1)))
    stopped = (mill.fetch.s("a") | mill.total.s()).delay()
    spared = (mill.fetch.s("a") | mill.add.si(1, 2)).delay()
    drain()
    with pytest.raises(InvalidCall, match="it was pruned"):
        stopped.get(timeout=10)
    assert (spared.get(timeout=10), mill.runs("total")) == (3, [])
