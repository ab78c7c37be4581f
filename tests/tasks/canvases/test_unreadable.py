"""Followers that are not signatures: refused by the sender, and failed alone by the worker."""

import pytest
from celery import Celery

from onceproof import InvalidCall
from onceproof.testing import drain


@pytest.mark.parametrize("option", ["link", "link_error"])
def test_a_link_that_is_not_a_signature_is_refused_by_name(mill, option):
    for bad in ("total", mill.total, [mill.total.s(), "total"], [mill.total]):
        call = mill.add.s(1, 1).set(**{option: bad})
        for send in (call.delay, (mill.add.s(1, 1) | mill.add.s(1).set(**{option: bad})).delay):
            with pytest.raises(InvalidCall, match=f"{option} takes signatures.*total"):
                send()
        with pytest.raises(InvalidCall, match=option):
            mill.once.enqueue(call)
    assert drain() == []


UNREADABLE = [
    "total",
    7,
    {},
    {"task": "total", "options": 1},
    {"task": "x", "subtask_type": "group"},
]


def send_unchecked(mill, name, args, **options):
    """As a sender without Onceproof does."""
    return Celery.send_task(mill.app, name, args, **options)


def test_the_siblings_of_a_follower_that_cannot_be_read_run_once(mill):
    result = send_unchecked(mill, "add", (1, 1), link=[*UNREADABLE, mill.total.s()])
    send_unchecked(mill, "shaky", ("always",), link_error=[*UNREADABLE, mill.alarm.s()])
    drain()
    assert (result.get(timeout=30), mill.runs("total"), len(mill.runs("alarm"))) == (2, [(2,)], 1)


def test_a_chain_with_a_step_that_cannot_be_read_fails_its_other_steps(mill):
    last = mill.total.s().set(task_id="last", link_error=["alarm", mill.alarm.s()])
    result = send_unchecked(mill, "add", (1, 1), chain=[last, "total"])
    drain()
    assert (result.get(timeout=30), mill.ran[1:]) == (2, [("alarm", "last")])
    with pytest.raises(InvalidCall, match="not a signature"):
        mill.app.AsyncResult("last").get(timeout=30)
