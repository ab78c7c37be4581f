"""RabbitMQ as the broker, with Redis for the leases."""

from contextlib import closing

import pytest
from kombu import Queue

from onceproof.config.local.ports import free_port
from support.infrastructure import RabbitMQ
from support.programs import needs
from support.promises import APP, check_lost_message_is_sent_again, check_promises
from support.waiting import eventually

pytestmark = needs("rabbitmq-server", "epmd")


@pytest.fixture(scope="module")
def rabbitmq(module_sandbox):
    return RabbitMQ(module_sandbox).start()


@pytest.fixture(scope="module")
def link(module_sandbox, rabbitmq):
    """What the worker reaches the broker through."""
    return module_sandbox.proxy(rabbitmq.url)


@pytest.fixture(scope="module")
def orders(module_sandbox, rabbitmq, link):
    module_sandbox.env.update(
        CELERY_BROKER_URL=rabbitmq.url,
        CELERY_RESULT_BACKEND="rpc://",
        ONCEPROOF_LEASE_URL=module_sandbox.redis_url,
        ONCEPROOF_LEASE_TTL="2",
    )
    orders = module_sandbox.load(APP)
    module_sandbox.worker(APP, pool="prefork", concurrency=2, env={"CELERY_BROKER_URL": link.url})
    return orders


@pytest.fixture
def channel(orders):
    with orders.app.connection() as connection:
        yield connection.default_channel


def test_the_promises_hold(orders, module_sandbox):
    check_promises(module_sandbox, orders)


def test_a_relay_passes_over_a_node_that_is_down(sandbox, rabbitmq):
    dead = f"amqp://guest:guest@127.0.0.1:{free_port()}//"
    sandbox.env.update(CELERY_BROKER_URL=f"{dead};{rabbitmq.url}", CELERY_RESULT_BACKEND="rpc://")
    listed = sandbox.load(APP)
    broker, relay = listed.once._runtime.new_relay("worker")
    with closing(broker):
        listed.once.enqueue(listed.charge.s(1).set(queue="listed"))
        relay.run_once()
        assert broker.depth("listed") == 1


def test_results_come_back_over_rpc(orders):
    assert orders.charge.delay("rpc", 5).get(timeout=60) == 5
    operation = orders.once.enqueue(orders.charge.s("rpc again", 6))
    assert orders.app.AsyncResult(operation.task_id).get(timeout=60) == 6


@pytest.mark.parametrize("loss", ["queue_purge", "queue_delete"])
def test_a_lost_message_is_sent_again(orders, module_sandbox, channel, loss):
    key = check_lost_message_is_sent_again(
        module_sandbox, orders, lambda: getattr(channel, loss)("idle")
    )
    assert channel.basic_get("idle", no_ack=True).headers["operation_key"] == key
    orders.once.operations.cancel(key)
    module_sandbox.sql("DELETE FROM {schema}.outbox WHERE key = %s", [key])


def test_another_apps_priority_queue_is_used_as_it_is(orders, channel):
    queue = Queue("theirs", queue_arguments={"x-max-priority": 9})(channel)
    queue.declare()
    orders.once.enqueue_many(
        [orders.charge.s(f"p{n}").set(queue="theirs", priority=n) for n in (1, 7)]
    )
    eventually(lambda: queue.queue_declare(passive=True).message_count >= 2, "both messages")
    first = channel.basic_get("theirs", no_ack=True)
    assert (first.headers["operation_key"], first.properties["delivery_mode"]) == ("charge:p7", 2)


def test_a_running_job_has_left_the_broker_but_not_the_outbox(orders, module_sandbox, channel):
    """So RabbitMQ's consumer timeout cannot end it."""
    doomed = module_sandbox.worker(APP, pool="prefork", args=["--queues=long"])
    inspect = orders.app.control.inspect([doomed.hostname], limit=1)

    def next_call():
        message = channel.basic_get("long", no_ack=True)
        return message and message.headers["task"] == orders.charge.name and message

    with orders.ledger.hold("charging:long") as gate:
        orders.once.enqueue(orders.charge.s("long").set(queue="long"))
        gate.wait_for_arrival()
        for _ in range(2):  # its loop sends the acknowledgement before the second answer
            [running] = eventually(lambda: (inspect.active() or {}).get(doomed.hostname), "the job")
        doomed.kill()
    assert running["acknowledged"]
    # RabbitMQ would have given its own back at once, and marked it.
    assert not eventually(next_call, "the outbox's message").delivery_info["redelivered"]


def test_a_broken_connection_redelivers_but_repeats_nothing(orders, link):
    with orders.ledger.hold("charging:cut") as gate:
        orders.once.enqueue(orders.charge.s("cut"))
        gate.wait_for_arrival()
        link.drop_connections()
        orders.once.enqueue(orders.charge.s("after the cut"))
        orders.ledger.wait_for("charge:after the cut")
    assert orders.once.operations.wait("charge:cut", timeout=60).state == "succeeded"
    assert orders.ledger.count("charge:cut") == 1


def test_a_worker_without_a_lease_url_says_what_it_needs(orders, module_sandbox):
    done = module_sandbox.run("celery", "-A", APP, "worker", env={"ONCEPROOF_LEASE_URL": None})
    assert done.returncode != 0
    assert "Set lease_url" in done.stderr
