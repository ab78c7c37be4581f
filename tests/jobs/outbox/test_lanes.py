"""What the relay publishes for a concurrency key, one pass at a time and with no worker."""

import pytest

from onceproof.models import operations, outbox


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


def has_to_wait(shop, task, key):
    """What a worker does with a message whose lane is full."""
    database = shop.once._runtime.database
    assert outbox.wait_in_lane(
        database, operations.read(database, key), task._definition.policy.text
    )


def test_a_key_that_nobody_waits_for_is_published(shop, relay_once):
    shop.once.enqueue_many([shop.sync.s("free", n) for n in range(3)])
    assert set(relay_once().values()) == {"sent"}


def test_only_the_key_with_a_queue_is_parked_and_its_head_is_not_left_waiting(shop, relay_once):
    shop.once.enqueue(shop.sync.s("busy", 0))
    has_to_wait(shop, shop.sync, "sync:0")
    shop.once.enqueue_many([shop.sync.s("busy", 1), shop.sync.s("other", 2), shop.charge.s(3)])
    assert relay_once() == {
        "sync:0": "due",
        "sync:1": "parked",
        "sync:2": "sent",
        "charge:3": "sent",
    }


def test_as_many_are_woken_as_there_are_free_slots_and_none_is_parked_again(shop, relay_once):
    shop.once.enqueue(shop.export.s("tenant", 0))
    has_to_wait(shop, shop.export, "export:0")
    shop.once.enqueue_many([shop.export.s("tenant", n) for n in (1, 2)])
    assert relay_once() == {"export:0": "due", "export:1": "due", "export:2": "parked"}
    assert relay_once() == {"export:0": "sent", "export:1": "sent", "export:2": "parked"}
