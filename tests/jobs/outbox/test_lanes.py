"""What the relay publishes for a concurrency key, one pass at a time and with no worker."""

import pytest


@pytest.fixture
def shop(sandbox):
    return sandbox.load("apps.shop")


@pytest.fixture
def relay_once(shop, sandbox):
    broker, relay = shop.once._runtime.new_relay("test")

    def relay_once():
        relay.run_once()
        return dict(sandbox.sql("SELECT key, state FROM {schema}.outbox"))

    yield relay_once
    broker.close()


def test_only_as_many_of_a_key_are_published_as_may_run(shop, relay_once):
    shop.once.enqueue_many([shop.sync.s("busy", 0), shop.sync.s("busy", 1), shop.sync.s("idle", 2)])
    shop.once.enqueue_many([shop.export.s("tenant", n) for n in range(3)])
    shop.once.enqueue(shop.charge.s(0))
    states = relay_once()
    assert {key for key in states if states[key] != "sent"} == {"sync:1", "export:2"}
    assert states["sync:1"] == states["export:2"] == "parked"


def test_a_delayed_operation_parks_nobody(shop, relay_once):
    shop.once.enqueue_many([shop.sync.s("one", 0).set(countdown=600), shop.sync.s("one", 1)])
    assert relay_once() == {"sync:0": "due", "sync:1": "sent"}


def test_as_many_are_woken_as_there_are_free_slots_and_none_is_parked_again(shop, relay_once):
    shop.once.enqueue_many([shop.export.s("tenant", n) for n in range(5)])
    relay_once()
    for key in ("export:0", "export:1"):
        shop.once.operations.cancel(key)
    states = relay_once()
    assert [states[f"export:{n}"] for n in (2, 3, 4)] == ["sent", "sent", "parked"]
