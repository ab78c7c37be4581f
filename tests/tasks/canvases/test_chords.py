"""A chord of guarded members calls its body once, when all of them have succeeded."""

import pytest
from celery import chord, group
from celery.exceptions import ChordError

from onceproof import InvalidCall
from onceproof.testing import drain


@pytest.mark.parametrize("backend", [None, "rpc://", "cache+memory://"])
def test_members_of_any_shape_need_no_result_backend(mill):
    add, total = mill.add, mill.total
    header = [
        add.s(1, 1),
        add.s(1, 2) | add.s(1),
        group(add.s(2, 3), add.s(3, 3)),
        chord([add.s(3, 4), add.s(4, 4)], total.s()),
        add.s(4, 5) | group(add.s(0), add.s(1)),
    ]
    (mill.fetch.s("a") | chord([add.s(0), add.s(1)], total.s())).delay()
    chord(header)(mill.plain.s())
    drain()
    [(values,)] = mill.runs("plain")
    assert (values[:2], sorted(values[2:4]), values[4:]) == ([2, 4], [5, 6], [[7, 8], [9, 10]])
    assert ([1, 2],) in mill.runs("total")


@pytest.mark.parametrize("backend", [None])
def test_a_chord_that_nothing_could_count_is_refused(mill):
    with pytest.raises(InvalidCall, match="its member plain"):
        (mill.fetch.s("a") | chord([mill.plain.s(), mill.add.s(1)], mill.total.s())).delay()
    assert drain() == []


def test_one_operation_may_fill_several_places_and_have_ended_before(mill):
    mill.fetch.delay("a", 3)
    drain()
    canvas = chord([mill.fetch.s("a", 3), mill.fetch.s("b"), mill.fetch.s("b")], mill.total.s())
    results = [canvas.delay(), canvas.delay()]
    drain()
    assert [result.get() for result in results] == [[3, 1, 1]] * 2
    assert (len(mill.runs("fetch")), len(mill.runs("total"))) == (2, 2)


def test_a_member_whose_key_conflicts_lends_no_other_calls_receipt(mill):
    mill.fetch.delay("a", 3)
    result = chord([mill.fetch.s("a", 4), mill.fetch.s("b")])(mill.total.s())
    drain()
    assert (mill.runs("total"), result.state) == ([], "FAILURE")
    assert "KeyConflict" in str(result.result)


@pytest.mark.parametrize("other", ["guarded", "plain"])
def test_an_unknown_member_holds_its_chord_until_it_is_settled(mill, other):
    second = mill.add.s(0, 1) if other == "guarded" else mill.plain.s(1)
    result = chord([mill.shaky.s("unknown"), second])(mill.total.s().on_error(mill.alarm.s()))
    drain()
    assert result.state == "PENDING"
    mill.settle("shaky:unknown", 7)
    drain()
    assert (mill.runs("total"), mill.runs("alarm")) == ([([7, 1],)], [])


@pytest.mark.parametrize("where", ["last", "first", "inner"])
def test_a_failure_is_reported_once_and_a_retry_still_ends_the_chord(mill, where):
    member = mill.shaky.s("refused")
    if where == "first":
        member |= mill.add.s(0)
    elif where == "inner":
        member = chord([member, mill.add.s(1, 1)], mill.add.si(3, 4))
    body = mill.total.s().on_error(mill.alarm.s()).on_error(mill.inquest.s())
    result = chord([member, mill.add.s(0, 1)])(body)
    drain()
    assert isinstance(mill.app.AsyncResult(result.id).result, ChordError)
    mill.retry("shaky:refused")
    drain()
    assert mill.runs("total") == [([7, 1],)]
    assert mill.runs("alarm") == [(result.id,)]
    assert mill.runs("inquest") == [(result.id, "ChordError", [])]


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
def test_one_failure_calls_the_errback_of_nested_chords_once(mill):
    inner = chord([mill.shaky.s("always")], mill.total.s())
    outer = chord([chord([inner], mill.total.s()), mill.add.s(1, 1)], mill.total.s())
    result = outer.on_error(mill.plain.si("told")).delay()
    drain()
    assert (mill.runs("plain"), result.state) == ([("told",)], "FAILURE")


def test_a_member_may_add_guarded_and_plain_members(mill):
    @mill.once.task(name="more", bind=True)
    def more(self):
        self.add_to_chord(mill.add.s(1, 1))
        self.add_to_chord(mill.plain.s(3))
        return 0

    chord([more.s(), mill.add.s(0, 1)])(mill.total.s())
    drain()
    assert mill.runs("total") == [([0, 1, 2, 3],)]


def test_a_member_whose_id_was_another_calls_fails_its_chord(mill):
    mill.add.apply_async([1, 1], task_id="same")
    result = chord([mill.add.s(2, 2).set(task_id="same")])(mill.total.s())
    drain()
    assert (result.state, mill.app.AsyncResult("same").get()) == ("FAILURE", 2)
