"""A canvas that has failed answers its caller, also when the result backend has lost the answer."""

import pytest
from celery import chord

from onceproof import KeyConflict, OperationFailed, OutcomeUnknown
from onceproof.testing import drain


def get_after_a_loss(mill, result):
    backend = mill.app.backend
    backend.delete(backend.get_key_for_task(result.id))
    return mill.app.AsyncResult(result.id).get(timeout=30)


def in_a_chain(mill):
    return mill.shaky.s("refused") | mill.add.s(1) | mill.add.s(1), 9


def in_a_chord(mill):
    return chord([mill.shaky.s("refused"), mill.add.s(1, 1)], mill.total.s()), [7, 2]


@pytest.mark.parametrize("failing", [in_a_chain, in_a_chord])
def test_the_last_step_tells_of_a_failure_before_it_until_it_has_run(mill, failing):
    canvas, value = failing(mill)
    result = canvas.delay()
    drain()
    with pytest.raises(OperationFailed, match=r"shaky:refused.*closed"):
        get_after_a_loss(mill, result)
    mill.retry("shaky:refused")
    drain()
    assert get_after_a_loss(mill, result) == value


def test_the_last_step_of_a_chain_tells_of_an_unknown_outcome_before_it(mill):
    result = (mill.shaky.s("unknown") | mill.add.s(1)).delay()
    drain()
    with pytest.raises(OutcomeUnknown):
        get_after_a_loss(mill, result)


def test_the_last_step_of_a_chain_tells_of_a_conflict_before_it(mill):
    mill.fetch.delay("a", 1)
    result = (mill.fetch.s("a", 2) | mill.add.s(1)).delay()
    drain()
    with pytest.raises(KeyConflict, match="fetch:a"):
        get_after_a_loss(mill, result)


def test_a_chain_tells_that_its_head_was_a_duplicate_whose_replacement_failed(mill):
    @mill.once.task(name="route", key="route:{n}", bind=True)
    def route(self, n):
        raise self.replace(mill.shaky.s("always"))

    route.delay(1)
    second = (route.s(1) | mill.add.s(1)).delay()
    drain()
    for result in (second, second.parent):
        with pytest.raises(OperationFailed, match="closed"):
            get_after_a_loss(mill, result)
