"""A follower never gets the placeholder of a result that could not be kept."""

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
