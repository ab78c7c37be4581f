import random

from support.sending import straight
from support.waiting import eventually

QUIET = ["--loglevel=WARNING"]


def test_a_thousand_keys_delivered_five_times_give_a_thousand_effects(sandbox):
    shop = sandbox.load("apps.shop")
    sandbox.workers(2, "apps.shop", args=QUIET)
    orders = [order for order in range(1000) for _ in range(5)]
    # Copies stay close together, so that they race.
    jitter = random.Random(1)
    orders.sort(key=lambda order: order + jitter.uniform(0, 3))
    backend = shop.app.backend
    sent = [
        (order, backend.get_key_for_task(straight(shop.charge.s(order)).id)) for order in orders
    ]
    keys = [key for _, key in sent]
    eventually(lambda: sandbox.redis.exists(*keys) == 5000, "every answer", timeout=280)
    answers = [backend.decode_result(stored)["result"] for stored in sandbox.redis.mget(keys)]
    assert answers == [{"order": order, "cents": 100} for order in orders]
    assert shop.ledger.counts("charge:") == {f"charge:{order}": 1 for order in range(1000)}


def test_a_relay_killed_between_publishing_and_marking_loses_and_repeats_nothing(sandbox):
    shop = sandbox.load("apps.shop")
    shop.once.enqueue_many([shop.charge.s(order) for order in range(1000)])
    dies_before_marking = """
import os, signal, apps.shop as shop
from onceproof.models import outbox_relay
outbox_relay.mark_sent = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
shop.once._runtime.new_relay("doomed")[1].run_once()
"""
    assert sandbox.run("python", "-c", dies_before_marking).returncode == -9
    assert 0 < sandbox.redis.llen("shop") < 1000
    sandbox.workers(2, "apps.shop", args=QUIET)
    eventually(
        lambda: not sandbox.sql("SELECT 1 FROM {schema}.outbox LIMIT 1"),
        "an empty outbox",
        timeout=200,
    )
    assert shop.ledger.counts("charge:") == {f"charge:{order}": 1 for order in range(1000)}


def test_a_backlog_of_packs_that_is_merely_slow_is_not_sent_again(sandbox):
    shop = sandbox.load("apps.shop")
    shop.once.enqueue_many([shop.bulk.s(order) for order in range(100)])
    broker, relay = shop.once._runtime.new_relay("test", packs=True)
    relay.run_once()
    relay.search()
    broker.close()
    assert sandbox.redis.llen("shop") == 10
    assert sandbox.sql("SELECT DISTINCT state FROM {schema}.outbox") == [("sent",)]


def test_a_warm_shutdown_gives_back_prefetched_messages_that_redis_kept_no_copy_of(sandbox):
    sandbox.env["ONCEPROOF_LEASE_TTL"] = "600"
    shop = sandbox.load("apps.shop")
    worker = sandbox.worker("apps.shop", pool="prefork", concurrency=1)
    shop.charge.delay("first").get(60)
    with shop.ledger.hold("before charge:0") as gate:
        made = shop.once.enqueue_many([shop.charge.s(order) for order in range(3)])
        gate.wait_for_arrival()
        worker.wait_for_log(f"[{made[-1].task_id}] received")
        assert sandbox.redis.hlen("unacked") == 0
        worker.begin_warm_stop()
        worker.wait_for_log("Warm shutdown")
    worker.wait_exit()
    assert (
        sandbox.redis.llen("shop")
        == 3 - len(shop.ledger.counts("charge:").keys() - {"charge:first"})
        > 0
    )


def test_a_pack_that_redis_kept_no_copy_of_outlives_its_worker(sandbox):
    shop = sandbox.load("apps.shop")
    worker = sandbox.worker("apps.shop", pool="prefork", concurrency=1)
    shop.charge.delay("first").get(60)  # Kombu still copies the first message of a connection
    with shop.ledger.hold("before charge:0") as gate:
        shop.once.enqueue(shop.charge.s(0))
        gate.wait_for_arrival()
        made = shop.once.enqueue_many([shop.bulk.s(order) for order in range(3)])
        waiting = "SELECT count(*) FROM {schema}.outbox WHERE holder IS NOT NULL AND task = %s"
        eventually(lambda: sandbox.sql(waiting, [shop.bulk.name]) == [(3,)], "the pack to be held")
        assert sandbox.redis.hlen("unacked") == 0
        worker.kill()
    sandbox.worker("apps.shop")
    assert [shop.once.operations.wait(one.key, 60).attempt for one in made] == [1, 1, 1]
