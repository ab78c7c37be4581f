"""Calls are collected through Celery's own ways of sending, and then commit together."""

from contextlib import suppress

import pytest
from celery import group

from onceproof import KeyConflict
from onceproof.testing import drain


class Shop:
    def __init__(self, once):
        self.ran = ran = []
        self.sender, self.database = once._runtime.sender, once._runtime.database

        @once.task(name="charge", key="charge:{order}")
        def charge(order, cents=1):
            ran.append(("charge", order))
            return order

        @once.task(name="ship")
        def ship(order):
            ran.append(("ship", order))

        @once.app.task(name="note", shared=False)
        def note(text):
            ran.append(("note", text))

        self.charge, self.ship, self.note = charge, ship, note


@pytest.fixture
def shop(once):
    return Shop(once)


def test_nothing_is_sent_until_the_commit(shop):
    with shop.sender.collecting() as sends:
        results = group(shop.charge.s(1), shop.charge.s(2), shop.note.s("a")).delay()
    assert (drain(), shop.ran) == ([], [])
    assert [(send.key, send.options["group_index"]) for send in sends] == [
        ("charge:1", 0),
        ("charge:2", 1),
        (None, 2),
    ]
    shop.sender.commit(shop.database, sends)
    drain()
    assert results.get(timeout=10) == [1, 2, None]
    assert sorted(shop.ran) == [("charge", 1), ("charge", 2), ("note", "a")]


def test_rollback_takes_every_collected_call_back(shop):
    with shop.sender.collecting() as sends:
        shop.charge.delay(1)
        shop.note.delay("a")
    with suppress(ZeroDivisionError), shop.database.atomic() as transaction:
        shop.sender.commit(transaction, sends)
        raise ZeroDivisionError
    assert (drain(), shop.ran) == ([], [])


def test_each_caller_of_one_key_gets_its_own_answer(shop):
    shop.charge.delay(2)
    with shop.sender.collecting() as sends:
        results = [shop.charge.delay(order) for order in (1, 1, 2, 3)]
        other = shop.charge.delay(1, cents=2)
    shop.sender.commit(shop.database, sends)
    drain()
    assert [result.get(timeout=10) for result in results] == [1, 1, 2, 3]
    assert [send.recorded.is_first for send in sends] == [True, False, False, True, False]
    with pytest.raises(KeyConflict):
        other.get(timeout=10)
    assert sorted(shop.ran) == [("charge", 1), ("charge", 2), ("charge", 3)]


def test_collector_may_change_the_key_and_the_options(shop):
    with shop.sender.collecting() as sends:
        shop.ship.s(1).set(link=shop.note.si("first")).delay()
    sends[0].key, sends[0].options["link"] = "chosen", shop.note.si("second")
    shop.sender.commit(shop.database, sends)
    assert [operation.key for operation in drain()] == ["chosen"]
    assert shop.ran == [("ship", 1), ("note", "second")]
