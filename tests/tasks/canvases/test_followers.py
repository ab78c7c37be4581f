"""Links, chains and errbacks of a guarded task, and canvases that cannot be sent."""

import time
from itertools import product

import pytest
from celery import chord, group
from celery.exceptions import Reject

from onceproof import InvalidCall, NotApplied, WrongArguments
from onceproof.testing import drain


def test_each_send_of_a_canvas_has_followers_of_its_own(mill):
    flow, linked = mill.add.s(1, 1) | mill.add.s(1), mill.add.s(5, 5).set(link=mill.total.s())
    results = [flow.delay() for _ in range(3)]
    for _ in range(3):
        linked.delay()
    drain()
    assert mill.runs("add").count((2, 1)) == len(mill.runs("total")) == 3
    assert [result.get() for result in results] == [3, 3, 3]
    assert [child.id for child in results[0].parent.children] == [results[0].id]


@pytest.mark.parametrize("is_answered", [True, False])
def test_an_id_that_is_used_in_a_second_canvas_gets_its_followers(mill, is_answered):
    for amount in (1, 2):
        (mill.fetch.s("a").set(task_id="same") | mill.add.s(amount)).delay()
        if is_answered:
            drain()
    drain()
    assert sorted(mill.ran) == [("add", 1, 1), ("add", 1, 2), ("fetch", "a")]


def test_a_failed_id_in_a_second_canvas_fails_it_with_the_same_error(mill):
    for errback in (mill.alarm.s(), mill.inquest.s()):
        mill.shaky.apply_async(["always"], task_id="same", link_error=errback)
        drain()
    assert mill.ran == [("alarm", "same"), ("inquest", "same", "NotApplied", ["always"])]


def test_a_plain_task_that_is_delivered_twice_sends_one_guarded_link(mill):
    @mill.app.task(name="twice", bind=True, shared=False)
    def twice(self):
        if not self.request.retries:
            self.signature_from_request(retries=1).delay()
        return 1

    twice.apply_async(link=mill.total.s())
    drain()
    assert mill.ran == [("total", 1)]


@pytest.mark.parametrize("how", ["unknown", "refused"])
def test_a_chain_goes_on_after_a_persons_decision(mill, how):
    for amount in (1, 2):  # the second is a duplicate
        (mill.shaky.s(how) | mill.add.s(amount)).on_error(mill.alarm.s()).delay()
    drain()
    if how == "unknown":
        mill.settle("shaky:unknown", 7)
    else:
        mill.retry("shaky:refused")
    drain()
    assert (sorted(mill.runs("add")), len(mill.runs("alarm"))) == ([(7, 1), (7, 2)], 2)


def test_errbacks_of_every_form_run_once_for_each_failure(mill):
    @mill.app.task(name="note", shared=False)
    def note(request, error, traceback):
        mill.ran.append(("note", request.id, type(error), "closed" in traceback))

    errbacks = [mill.alarm.s(), mill.inquest.s(), note.s(), mill.plain.s(), mill.add.si(1, 2)]
    id_ = mill.shaky.apply_async(["always"], link_error=errbacks).id
    drain()
    once = [
        ("add", 1, 2),
        ("alarm", id_),
        ("inquest", id_, "NotApplied", ["always"]),
        ("note", id_, NotApplied, True),
        ("plain", id_),
    ]
    assert sorted(mill.ran) == once
    mill.retry("shaky:always")
    drain()
    assert sorted(mill.ran) == sorted(once * 2)


def test_a_plain_task_may_have_a_guarded_errback_of_three_arguments(mill):
    @mill.app.task(name="boom", shared=False)
    def boom(order):
        raise ValueError(order)

    result = boom.apply_async([7], link_error=mill.inquest.s())
    drain()
    assert mill.ran == [("inquest", result.id, "ValueError", [7])]


MISFITS = {
    "call": lambda m: m.add.s(1),
    "link": lambda m: m.add.s(1, 1).set(link=[m.total.s(), m.add.s()]),
    "plain link": lambda m: m.add.s(1, 1).set(link=m.plain.s(1)),
    "link of a link": lambda m: m.add.s(1, 1).set(link=m.total.s().set(link=m.add.si(1))),
}
SENDERS = {
    "delay": lambda m, call: call.delay(),
    "enqueue": lambda m, call: m.once.enqueue(call),
    "enqueue_many": lambda m, call: m.once.enqueue_many([m.add.s(1, 1), call]),
    "publish": lambda m, call: m.once.publish(call),
    "group": lambda m, call: group(m.add.s(1, 1), call).delay(),
    "by name": lambda m, call: m.app.send_task(call.task, call.args, **call.options),
}


def test_every_sender_refuses_what_cannot_fit_with_the_same_error(mill):
    for misfit, send in product(MISFITS.values(), SENDERS.values()):
        with pytest.raises(WrongArguments):
            send(mill, misfit(mill))
    with pytest.raises(WrongArguments):
        (mill.add.s(1, 1) | mill.total.s()).apply_async(link=mill.add.s())
    with pytest.raises(WrongArguments):
        group(mill.add.s(1, 1), mill.plain.s()).delay()
    assert (drain(), mill.ran) == ([], [])


def test_a_follower_that_cannot_be_sent_fails_alone(mill, monkeypatch):
    misfit = mill.add.s().set(task_id="misfit").on_error(mill.alarm.s())
    with monkeypatch.context() as sender:  # it has another version of the task
        sender.setattr(mill.add, "typing", False)
        result = mill.fetch.apply_async(["a"], link=[misfit, mill.total.s()])
    drain()
    assert sorted(mill.ran) == [("alarm", "misfit"), ("fetch", "a"), ("total", 1)]
    assert (result.get(), mill.app.AsyncResult("misfit").state) == (1, "FAILURE")


BAD = {
    "member": lambda m: group(m.plain.s(1), m.add.s(1, 1), m.add.s(1)),
    "generated": lambda m: group(m.add.s(*[1] * n) for n in (2, 2, 2, 2, 1)),
    "step": lambda m: m.plain.s(1) | m.add.s(1, 1),
    "body": lambda m: chord([m.add.s(1, 1)], m.add.s()),
    "value": lambda m: group(m.add.s(1, 1), m.add.s(1, object())),
}


@pytest.mark.parametrize("flaw", BAD)
def test_a_canvas_that_cannot_be_sent_is_refused_whole(mill, flaw):
    with pytest.raises(InvalidCall):
        mill.once.publish(BAD[flaw](mill))
    with pytest.raises(InvalidCall):
        BAD[flaw](mill).delay()
    assert (drain(), mill.ran) == ([], [])


def test_a_published_canvas_is_recorded_in_the_callers_transaction(mill):
    database = mill.once._runtime.database
    canvas = chord([mill.fetch.s("a"), mill.fetch.s("b", 2)], mill.total.s())
    with pytest.raises(ZeroDivisionError), database.atomic() as transaction:  # noqa: PT012
        mill.once._runtime.canvases.publish(transaction, canvas)
        raise ZeroDivisionError
    assert drain() == []
    mill.once.publish(canvas)
    assert mill.once.operations.get("fetch:b").state == "pending"
    drain()
    assert mill.runs("total") == [([1, 2],)]


def test_a_generator_that_waits_has_its_members_recorded_as_they_come(mill):
    def members():
        yield mill.fetch.s("a")
        time.sleep(0.8)
        yield from map(mill.fetch.s, "bcd")
        yield mill.fetch.s("e", mill.once.operations.get("fetch:a").revision)

    chord(members())(mill.total.s())
    drain()
    assert mill.runs("total") == [([1] * 5,)]


def test_a_request_and_its_result_look_as_they_do_in_celery(mill):
    @mill.once.task(name="picky", effect="transactional", bind=True, typing=False)
    def picky(self, order):
        mill.ran.append((self.request.eta is not None, "onceproof_eta" in self.request.headers))
        raise Reject("no", requeue=False)

    rejected, misfit = picky.apply_async([1], countdown=5), picky.delay()
    drain()
    assert mill.ran == [(True, False)]
    assert (type(rejected.result), isinstance(misfit.result, TypeError)) == (Reject, True)
