"""What the relay cannot send is seen, and holds up nothing else."""

from contextlib import closing

import pytest

from onceproof import Unavailable
from onceproof.jobs.outbox.listener import Listener
from onceproof.jobs.outbox.relay_loop import RelayLoop


def test_message_keeps_its_age_while_redis_is_full(open_sandbox):
    with open_sandbox(private_redis=True) as sandbox:
        shop = sandbox.load("apps.shop")
        runtime = shop.once._runtime
        broker, relay = runtime.new_relay("me")
        with closing(broker):
            relay.search()
            shop.once.enqueue_many([shop.charge.s(n) for n in range(3)])
            sandbox.sql("UPDATE {schema}.outbox SET since = since - interval '10 min'")
            sandbox.redis.config_set("maxmemory", 1)
            with pytest.raises(Unavailable):
                relay.run_once()
        assert runtime.overview.status().oldest_due >= 600


def test_row_that_cannot_be_published_is_reported_until_it_is_cancelled(sandbox):
    shop = sandbox.load("apps.shop")
    runtime = shop.once._runtime
    shop.once.enqueue_many([shop.charge.s(n) for n in range(3)])
    sandbox.sql("UPDATE {schema}.outbox SET envelope = 'torn' WHERE key = 'charge:1'")
    broker, relay = runtime.new_relay("me")
    with closing(broker):
        relay.run_once()
        [stuck] = runtime.overview.status().stuck
        assert (stuck.obstacle, stuck.example_key) == ("unpublished", "charge:1")
        assert sandbox.redis.llen("shop") == 2

        shop.once.operations.cancel("charge:1")
        for _ in range(5):
            sandbox.sql("UPDATE {schema}.outbox SET since = now() WHERE key = 'charge:1'")
            assert relay.run_once() == 1
            assert runtime.overview.status().stuck == []
    assert sandbox.sql("SELECT 1 FROM {schema}.outbox WHERE key = 'charge:1'") == []


def test_no_pass_of_an_idle_relay_succeeds_until_redis_is_back(open_sandbox):
    with open_sandbox(private_redis=True, env={"ONCEPROOF_LEASE_TTL": "2"}) as sandbox:
        runtime = sandbox.load("apps.shop").once._runtime
        broker, relay = runtime.new_relay("me")
        listener = Listener(runtime.database.server, sandbox.schema)
        loop = RelayLoop(relay, listener)

        def run_for(passes):
            for _ in range(passes):
                loop.run_once()

        with closing(broker), closing(listener):
            run_for(4)
            sandbox.redis_server.stop(crash=True)
            with pytest.raises(Unavailable):
                run_for(100)
            for _ in range(3):
                with pytest.raises(Unavailable):
                    run_for(1)
            sandbox.redis_server.start()
            run_for(2)
