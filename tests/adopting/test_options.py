"""A message that went through the outbox is the one that Celery itself would have sent."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery
from kombu import Exchange, Queue, binding
from kombu.common import Broadcast

from onceproof import Onceproof
from onceproof.tasks.messages.routes import queue_behind
from support.sending import straight

QUEUES = ("usual", "urgent", "reports", "elsewhere")
# These name the sender or the operation.
DIFFERENT = {"origin", "operation_key", "argsrepr", "kwargsrepr"}
DIFFERENT |= {"onceproof_recorded", "onceproof_ticket"}
TOMORROW = datetime.now(UTC) + timedelta(days=1)

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")


@pytest.fixture(scope="module")
def routed(module_sandbox):
    return module_sandbox.load("apps.routed")


@pytest.fixture(scope="module")
def relay(routed):
    broker, relay = routed.once._runtime.new_relay("test")
    yield relay
    broker.close()


def in_the_broker(app):
    found = []
    with app.connection() as connection:
        for name in QUEUES:
            while message := Queue(name)(connection).get(no_ack=True, accept=["json", "msgpack"]):
                args, kwargs, followers = message.decode()
                found.append(
                    {
                        "queue": name,
                        "body": [args, kwargs, {k: v for k, v in followers.items() if v}],
                        "content_type": message.content_type,
                        "route": [message.delivery_info[k] for k in ("exchange", "routing_key")],
                        **{k: message.properties.get(k) for k in ("priority", "correlation_id")},
                        **{k: message.properties.get(k) for k in ("delivery_mode", "message_id")},
                        **{k: v for k, v in message.headers.items() if k not in DIFFERENT},
                    }
                )
    return found


CASES = {
    "nothing": ("probe", {}),
    "task_routes": ("by_route", {}),
    "a topic exchange": ("by_topic", {}),
    "the task's options": ("by_options", {}),
    "the call's options over the task's": ("by_options", {"queue": "usual", "priority": 0}),
    "the call's queue over the route": ("by_route", {"queue": "usual"}),
    "a queue that is not declared": ("probe", {"queue": "elsewhere"}),
    "a routing key": ("probe", {"queue": "reports", "routing_key": "report.weekly"}),
    "priority": ("probe", {"priority": 9}),
    "headers": ("probe", {"headers": {"tenant": "Zoë", "baggage": {"a": [1]}}}),
    "properties": ("probe", {"delivery_mode": 1, "message_id": "m1"}),
    "serialiser": ("probe", {"serializer": "msgpack"}),
    "compression": ("probe", {"compression": "bzip2"}),
    "time limits": ("probe", {"time_limit": 9, "soft_time_limit": 8}),
    "expires": ("probe", {"expires": TOMORROW}),
    "ignore_result": ("probe", {"ignore_result": True}),
    "shadow": ("probe", {"shadow": "another name"}),
    "links": (
        "probe",
        {
            "link": {"task": "after", "options": {}},
            "link_error": [{"task": "sorry", "options": {}}],
        },
    ),
    "stamps": ("probe", {"stamped_headers": ["batch"], "batch": "b7"}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["enqueue", "publish"])
def test_the_outbox_changes_nothing_in_a_message(routed, relay, way, case):
    task, options = CASES[case]
    signature = getattr(routed, task).s(f"{way} {case}").set(task_id=f"{way} {case}", **options)
    straight(signature)
    [expected] = in_the_broker(routed.app)
    getattr(routed.once, way)(signature)
    assert relay.run_once() == 1
    assert in_the_broker(routed.app) == [expected]


def test_a_tracer_adds_its_header_where_the_call_is_made(routed, relay):
    routed.once.enqueue(routed.probe.s("before tracing"))
    routed.tracing("00-sender-01")
    try:
        routed.once.enqueue(routed.probe.s("traced"))
        routed.trace.set("00-relay-01")
        relay.run_once()
    finally:
        routed.stop_tracing()
    assert [m.get("traceparent") for m in in_the_broker(routed.app)] == [None, "00-sender-01"]


@pytest.mark.parametrize(
    "timing", [{"countdown": 86_400}, {"eta": TOMORROW}, {"eta": TOMORROW.isoformat()}]
)
def test_a_delayed_message_waits_in_postgres(routed, relay, module_sandbox, timing):
    operation = routed.once.enqueue(routed.probe.s(repr(timing)).set(**timing))
    assert relay.run_once() == 0
    [(due,)] = module_sandbox.sql(
        "SELECT since FROM {schema}.outbox WHERE key = %s", [operation.key]
    )
    assert abs(due - TOMORROW) < timedelta(hours=1)


def stranger(sandbox, **conf):
    """A sender that has none of the tasks' code."""
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    return Onceproof(app, database_url=sandbox.database_url, schema=sandbox.schema)


@pytest.mark.parametrize(
    ("task", "queue", "priority"),
    [("by_route", "urgent", 6), ("by_options", "urgent", 3), ("by_topic", "reports", 0)],
)
def test_a_sender_without_the_code_gets_the_workers_routes(
    routed, relay, module_sandbox, task, queue, priority
):
    sender = stranger(module_sandbox)
    sender.enqueue(sender.app.signature(f"apps.routed.{task}", ("x",)), key=f"python {task}")
    module_sandbox.sql("SELECT {schema}.enqueue(%s, %s, '[1]')", [f"apps.routed.{task}", task])
    assert relay.run_once() == 2
    assert [(m["queue"], m["priority"]) for m in in_the_broker(routed.app)] == [
        (queue, priority)
    ] * 2


def test_a_router_function_sees_the_arguments(routed, relay, module_sandbox):
    def by_first_argument(name, args, kwargs, options, task=None):
        return {"queue": args[0]}

    sender = stranger(module_sandbox, task_routes=[by_first_argument])
    for queue in ("urgent", "elsewhere"):
        sender.enqueue(sender.app.signature("any", (queue,)), key=f"to {queue}")
    relay.run_once()
    assert [m["queue"] for m in in_the_broker(routed.app)] == ["urgent", "elsewhere"]


def test_a_binding_that_the_broker_has_lost_is_declared_again(routed, module_sandbox):
    broker, relay = routed.once._runtime.new_relay("test")
    for name in ("declared", "declared again"):
        module_sandbox.redis.delete("_kombu.binding.topics")
        broker.epoch()
        routed.once.publish(routed.by_topic.s(name))
        relay.run_once()
        assert [m["queue"] for m in in_the_broker(routed.app)] == ["reports"]
    broker.close()


@pytest.mark.parametrize(
    ("pattern", "routing_key", "matches"),
    [
        ("report.#", "report.weekly.eu", True),
        ("report.#", "report", True),
        ("report.#", "reports.weekly", False),
        ("*.eu", "report.eu", True),
        ("*.eu", "report.weekly.eu", False),
        ("#", "any.thing", True),
    ],
)
def test_a_message_from_a_topic_is_traced_to_its_queue(pattern, routing_key, matches):
    """The relay declares that queue, without which Redis would drop the retry, and watches it."""
    app, topics = Celery(set_as_current=False), Exchange("topics", type="topic")
    for queue in (Queue("q", topics, pattern), Queue("q", [binding(topics, pattern)])):
        app.amqp.queues = [queue]
        assert queue_behind(app, "topics", routing_key) == ("q" if matches else None)


def test_a_route_that_names_only_an_exchange_is_watched_in_the_right_queue(
    routed, relay, module_sandbox
):
    route = {"exchange": "topics", "routing_key": "report.yearly"}
    key = routed.once.enqueue(routed.probe.s("by exchange").set(**route)).key
    relay.run_once()
    watched = module_sandbox.sql("SELECT queue FROM {schema}.outbox WHERE key = %s", [key])
    assert [(m["queue"],) for m in in_the_broker(routed.app)] == watched == [("reports",)]


def test_a_plain_task_can_be_broadcast(routed, relay):
    routed.app.amqp.queues.add(everyone := Broadcast("everyone"))
    received = []
    with (
        routed.app.connection() as connection,
        connection.Consumer([everyone], on_message=received.append, no_ack=True),
    ):
        with suppress(TimeoutError):
            connection.drain_events(timeout=2)  # until Redis confirms the subscription
        routed.once.publish(routed.follow.s(1, "all").set(queue="everyone"))
        relay.run_once()
        while not received:
            connection.drain_events(timeout=60)
    assert received[0].headers["task"] == routed.follow.name


unpickled = []


def mark(name):
    unpickled.append(name)
    return name


class Marker:
    def __reduce__(self):
        return mark, ("loaded",)


def test_nothing_is_unpickled_unless_the_app_accepts_pickle(routed, relay, module_sandbox):
    once = routed.once
    signature = routed.probe.s("pickled", blob=Marker()).set(serializer="pickle", queue="pickles")
    once.enqueue(signature)
    once.enqueue(signature)
    relay.run_once()
    assert "onceproof_omitted" in once.operations.get("probe:pickled").kwargs
    once.operations.list()
    assert unpickled == []

    trusting = stranger(module_sandbox, accept_content=["pickle"])
    assert trusting.operations.get("probe:pickled").kwargs == {"blob": "loaded"}
