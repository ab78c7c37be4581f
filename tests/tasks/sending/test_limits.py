"""What no worker could read, decode or schedule is refused by name, and changes nothing."""

import itertools
import json
import tracemalloc
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from celery import chain, group
from celery.app.task import Context

from onceproof import InvalidCall
from onceproof.models import outbox_relay
from onceproof.tasks.sending.packing import Packer
from support.commands import Commands

LAST_MOMENT = datetime.max.replace(tzinfo=UTC)
UNREADABLE = {"__type__": "unheard-of", "__value__": 1}


def doubled(value, times=30):
    for _ in range(times):
        value = [value, value]
    return value


@pytest.fixture(scope="module")
def loaded(module_sandbox):
    return module_sandbox.load("apps.shop")


@pytest.fixture
def shop(loaded, module_sandbox):
    module_sandbox.sql("TRUNCATE {schema}.outbox, {schema}.operations")
    return loaded


BAD_OPTIONS = [
    ("queue", "a\0b"),
    ("queue", "q" * 256),
    ("queue", 7),
    ("routing_key", "\ud800"),
    ("priority", "high"),
    ("priority", 256),
    ("time_limit", "5"),
    ("time_limit", 1e300),
    ("soft_time_limit", float("nan")),
    ("countdown", 10**5000),
    ("eta", LAST_MOMENT),
    ("expires", LAST_MOMENT),
    ("expires", 1e18),
    ("expires", "tomorrow"),
    ("expires", timedelta(days=1)),
    ("compression", "unheard-of"),
    ("content_type", "text/plain"),
    ("headers", ["a"]),
    ("headers", {"timelimit": "5"}),
    ("headers", {"expires": "never"}),
    ("headers", {"onceproof_slot": "soon"}),
    ("headers", {"large": "x" * 2**17}),
    ("headers", {"shared": doubled("x")}),
]


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS, ids=[name for name, _ in BAD_OPTIONS])
def test_option_that_cannot_be_obeyed_is_refused_at_every_door(shop, module_sandbox, name, value):
    def bad():
        return shop.charge.si(1).set(**{name: value})

    for send in (
        lambda: shop.once.enqueue(bad()),
        lambda: shop.once.enqueue_many([shop.charge.s(2), bad()]),
        lambda: shop.once.enqueue(shop.charge.s(2).set(link=bad())),
        lambda: shop.once.publish(group(shop.charge.s(2), chain(shop.charge.s(3), bad()))),
        lambda: shop.charge.apply_async((1,), **{name: value}),
    ):
        with pytest.raises(InvalidCall, match=name.removesuffix("s")):
            send()
    assert module_sandbox.sql("SELECT 1 FROM {schema}.outbox") == []
    assert module_sandbox.redis.keys() == []


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda it: it.s(1, trace=UNREADABLE), "No worker could read"),
        (lambda it: it.s(1).set(link=it.si(UNREADABLE)), "No worker could read"),
        (lambda it: it.s(1).set(headers={"h": UNREADABLE}), "headers"),
        (lambda it: it.s(1, trace=10**5000).set(serializer="pickle"), "4300 digits"),
        (lambda it: it.s(1).set(serializer="raw"), "raw"),
        (lambda it: it.s(1).set(link=7), "not a signature"),
        (lambda it: it.s(1).set(link=it.si("x" * 2**24)), "canvas has more"),
        (lambda it: it.app.signature("t" * 256), "name of a task"),
        (lambda it: group(it.s(UNREADABLE)), "No worker could read"),
        (lambda it: group(it.s("x" * 2**24)), "canvas has more"),
    ],
)
def test_call_that_could_not_be_read_back_is_refused(shop, module_sandbox, make, complaint):
    with pytest.raises(InvalidCall, match=complaint):
        shop.once.publish(make(shop.charge))
    assert module_sandbox.sql("SELECT 1 FROM {schema}.outbox") == []


@pytest.mark.parametrize(
    "make",
    [
        lambda it, bomb: it.s(1, trace=bomb),
        lambda it, bomb: it.s(1, trace=bomb).set(serializer="pickle"),
        lambda it, bomb: it.s(1).set(link=it.si(bomb)),
        lambda it, bomb: it.s(1).set(MessageGroupId=bomb),
        lambda it, bomb: group(it.s(bomb)),
    ],
)
def test_value_that_is_huge_only_when_written_out_is_refused_unwritten(shop, make):
    signature = make(shop.charge, doubled("x" * 1000, 17))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidCall, match="bytes"):
            shop.once.publish(signature)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**20


def test_canvas_without_end_is_refused(shop, monkeypatch):
    monkeypatch.setattr("onceproof.tasks.messages.options.MOST_SIGNATURES", 100)
    circle = shop.charge.s(1)
    circle.options["link"] = [circle]
    for canvas in (circle, group(shop.charge.s(n) for n in itertools.count())):
        with pytest.raises(InvalidCall, match="more than 100 parts"):
            shop.once.publish(canvas)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("args => '[[1e4300]]'", "4300 digits"),
        ("""kwargs => '{"__type__": "uuid", "__value__": {}}'""", "__type__"),
        ("queue => repeat('q', 256)", "queue"),
        ("headers => jsonb_build_object('h', repeat('x', 65536))", "headers"),
    ],
)
def test_sql_function_has_the_same_limits(shop, module_sandbox, given, complaint):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=complaint):
        module_sandbox.sql(f"SELECT {{schema}}.enqueue('t', 'k', {given})")


def published(shop):
    runtime = shop.once._runtime
    [row] = outbox_relay.take(runtime.database, 10, 2**20, outbox_relay.Rooms({}, 10)).messages
    return Packer(shop.app, runtime.codec).publication([row]).options


def test_options_for_the_broker_survive_the_outbox(shop, module_sandbox):
    given = {
        "MessageGroupId": "customer-7",
        "MessageDeduplicationId": "d",
        "correlation_id": "trace",
        "expiration": 60,
        "mandatory": True,
        "priority": 3,
    }
    shop.once.enqueue(shop.charge.s(1).set(**given, retry=True, countdown=0).stamp(seen="yes"))
    options = published(shop)
    assert options.items() >= given.items()
    assert not options.keys() & {"retry", "countdown", "seen"}

    module_sandbox.sql("UPDATE {schema}.outbox SET state = 'due', revision = 3")
    retry = published(shop)
    assert (retry["MessageGroupId"], "MessageDeduplicationId" in retry) == ("customer-7", False)


def test_options_for_the_broker_survive_from_a_delivered_message(shop):
    properties = {"MessageGroupId": "customer-7", "delivery_tag": "t", "expiration": "5000"}
    request = Context(id="1", args=[1], kwargs={}, called_directly=False, properties=properties)
    message, *_ = shop.once._runtime.composer.of_request(shop.charge, request, "json")
    assert json.loads(message.envelope)["properties"] == {"MessageGroupId": "customer-7"}


@pytest.mark.parametrize(
    "damage",
    [
        "arguments = '[[' || repeat('9', 5000) || '], {}, {}]'",
        """arguments = '[[{"__type__": "x", "__value__": 1}], {}, {}]'""",
        r"""arguments = '[["\ud800\u0000", NaN, 1e999], {}, {}]'""",
        "result_type = arguments_type, result = repeat('[', 700) || repeat(']', 700)",
        "due_at = '10000-01-02'",
    ],
)
def test_one_row_never_breaks_a_list(shop, module_sandbox, damage):
    shop.once.enqueue_many([shop.charge.s(n) for n in range(3)])
    module_sandbox.sql(f"UPDATE {{schema}}.operations SET {damage} WHERE key = 'charge:1'")
    module_sandbox.sql(
        "UPDATE {schema}.outbox m SET since = due_at FROM {schema}.operations o WHERE o.key = m.key"
    )
    run, keys = Commands(shop), ["charge:2", "charge:1", "charge:0"]
    assert [each.key for each in shop.once.operations.list()] == keys
    listed = run("ops list --json").stdout
    assert all(key in listed and key in run("ops list").stdout for key in keys)
    assert "charge:1" in run("ops show charge:1").stdout
    assert shop.once.operations.cancel("charge:1").state == "cancelled"
