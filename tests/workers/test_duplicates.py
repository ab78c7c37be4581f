import pytest
from celery import Celery, chain, chord, group
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from onceproof import InvalidKey, KeyConflict, Onceproof
from support.sending import straight
from support.waiting import PATIENCE, eventually


@pytest.fixture
def stranger(module_sandbox):
    """A sender that has none of the tasks' code."""
    app = Celery(
        set_as_current=False, broker=module_sandbox.redis_url, backend=module_sandbox.redis_url
    )
    app.conf.task_default_queue = "shop"
    once = Onceproof(app, database_url=module_sandbox.database_url, schema=module_sandbox.schema)
    yield once
    once._runtime.close()


def test_a_key_sent_again_gets_the_receipt(shop):
    first = straight(shop.charge.s(1, 5)).get(PATIENCE)
    assert shop.charge.delay(order=1, cents=5, trace="again").get(PATIENCE) == first
    assert shop.ledger.count("charge:1") == 1
    types = [event.type for event in shop.once.events.list(key="charge:1")]
    assert types == ["operation.running", "operation.succeeded", "operation.replayed"]


def test_duplicates_wait_without_a_slot_and_their_canvases_go_on(shop, parked):
    with shop.ledger.hold("before charge:2") as gate:
        first = shop.charge.delay(2)
        gate.wait_for_arrival()
        waiting = [shop.charge.delay(2) for _ in range(5)]
        chained = chain(shop.charge.s(2), shop.follow.s("chain")).delay()
        joined = chord([shop.charge.s(2), shop.plain.s("member")], shop.follow.s("chord")).delay()
        parked(7, "charge:2")
        assert shop.plain.delay("free").get(PATIENCE) == "free"
        assert not any(result.ready() for result in waiting)
    receipt = first.get(PATIENCE)
    assert [result.get(PATIENCE) for result in (*waiting, chained)] == [receipt] * 6
    assert joined.get(PATIENCE) == [receipt, "member"]
    assert shop.once.operations.get("charge:2").attempt == shop.ledger.count("charge:2") == 1


def test_a_call_by_name_is_held_to_its_key(shop, stranger):
    def send(*args, **options):
        return stranger.app.send_task("apps.shop.charge", args, **options).get(PATIENCE)

    assert send(3) == send(3, headers={"operation_key": "charge:3"})
    with pytest.raises(KeyConflict, match="declares the key"):
        send(3, headers={"operation_key": "mine"})
    assert shop.ledger.count("charge:3") == 1


def test_an_enqueue_without_the_code_leaves_the_comparison_to_the_worker(shop, stranger):
    def enqueue(key, *args, **kwargs):
        return stranger.enqueue(stranger.app.signature("apps.shop.charge", args, kwargs), key=key)

    def types():
        return [event.type for event in stranger.events.list(key="charge:4")]

    enqueue("charge:4", 4, 5)
    assert stranger.operations.wait("charge:4", PATIENCE).state == "succeeded"
    assert not enqueue("charge:4", order=4, cents=5).created
    eventually(lambda: "operation.replayed" in types(), "the same call, written another way")
    assert "operation.conflict" not in types()
    enqueue("charge:4", 4, 9)
    eventually(lambda: "operation.conflict" in types(), "the other call")
    assert shop.ledger.count("charge:4") == 1

    enqueue("not the declared key", 40)
    refused = stranger.operations.wait("not the declared key", PATIENCE)
    assert (refused.state, refused.error[:11], refused.attempt) == ("failed", "KeyConflict", 0)


def test_an_operation_for_a_task_without_a_guard_fails_and_never_runs(shop, stranger):
    stranger.enqueue(stranger.app.signature("apps.shop.plain", ["unguarded"]), key="plain:1")
    refused = stranger.operations.wait("plain:1", PATIENCE)
    assert refused.state == "failed"
    assert "@once.task" in refused.error
    assert shop.ledger.count("unguarded") == 0


def test_tasks_without_a_key_all_run_but_a_redelivery_does_not(shop):
    results = [
        shop.keyless.delay("seven"),
        shop.other_keyless.delay("seven"),
        shop.keyless.delay("seven"),
    ]
    assert [result.get(PATIENCE) for result in results] == ["seven"] * 3
    straight(shop.keyless.s("seven").set(task_id=results[0].id))
    eventually(
        lambda: shop.once.events.list(key=results[0].id)[-1].type == "operation.replayed",
        "a replay",
    )
    assert shop.ledger.count("seven") == 3


@pytest.mark.parametrize("order", [None, ""])
def test_calls_whose_key_field_is_empty_are_refused_and_never_merged(shop, stranger, order):
    for cents in (5, 5, 9):
        with pytest.raises(InvalidKey):
            stranger.app.send_task("apps.shop.charge", [order, cents]).get(PATIENCE)
    assert shop.ledger.count(f"charge:{order}") == 0


def test_the_same_key_with_another_amount_is_a_conflict(shop):
    shop.charge.delay(5, 5).get(PATIENCE)
    before = shop.once.operations.get("charge:5")
    with pytest.raises(KeyConflict, match="cents differs"):
        shop.charge.delay(5, 9).get(PATIENCE)
    assert shop.once.operations.get("charge:5") == before


def test_an_enqueue_runs_after_its_commit_and_never_after_a_rollback(shop, module_sandbox):
    engine = create_engine(module_sandbox.database_url.replace("://", "+psycopg://", 1))
    with Session(engine) as kept, Session(engine) as undone:
        for name, session in (("kept", kept), ("undone", undone)):
            shop.once.enqueue(shop.charge.s(name), session=session)
            shop.once.publish(shop.plain.s(f"plain {name}"), session=session)
            shop.once.publish(shop.plain.s(f"canvas {name}") | shop.follow.s(name), session=session)
        shop.once.operations.wait(shop.once.enqueue(shop.charge.s("overtakes")).key, PATIENCE)
        assert shop.ledger.count("charge:kept") == shop.ledger.count("plain kept") == 0
        undone.rollback()
        kept.commit()
    engine.dispose()
    for name in ("charge:kept", "plain kept", "followed kept"):
        shop.ledger.wait_for(name)
    eventually(
        lambda: not module_sandbox.sql("SELECT 1 FROM {schema}.outbox WHERE state <> 'kept'"),
        "an empty outbox",
    )
    assert not [name for name in shop.ledger.counts("") if "undone" in name]


def test_one_header_for_a_whole_group_is_a_conflict_and_drops_no_member_in_silence(shop):
    members = group(shop.keyless.s(f"member {n}") for n in range(3))
    results = members.apply_async(headers={"operation_key": "shared"}).results
    outcomes = [result.get(PATIENCE, propagate=False) for result in results]
    assert sorted(type(outcome).__name__ for outcome in outcomes) == [
        "KeyConflict",
        "KeyConflict",
        "str",
    ]
    assert sum(shop.ledger.counts("member ").values()) == 1


def test_a_copy_that_the_broker_restores_mid_run_changes_nothing(shop, module_sandbox):
    """What a visibility timeout does to a delayed message, and again to a running one."""

    def restore():
        with shop.app.connection_for_write(
            transport_options={"visibility_timeout": -1}
        ) as connection:
            for tag in module_sandbox.redis.hkeys("unacked"):
                connection.default_channel.qos.restore_by_tag(tag)

    with shop.ledger.hold("after charge:6") as gate:
        result = straight(shop.charge.s(6).set(countdown=1, link=shop.follow.s("restored")))
        eventually(lambda: module_sandbox.redis.hlen("unacked"), "the delayed message to be held")
        restore()
        gate.wait_for_arrival()
        restore()
        straight(shop.charge.s(6).set(task_id=result.id))
        assert shop.plain.delay("behind the copies").get(PATIENCE)
    assert result.get(PATIENCE) == {"order": 6, "cents": 100}
    shop.ledger.wait_for("followed restored")
    assert shop.ledger.count("charge:6") == 1


def test_nobody_keeps_a_subscription_for_a_published_canvas(shop, module_sandbox):
    members = [shop.plain.s(f"unread {n}").set(task_id=f"unread-{n}") for n in range(2)]
    shop.once.publish(chord(members, shop.follow.s("unread")))
    shop.ledger.wait_for("followed unread")
    assert module_sandbox.redis.pubsub_channels("*unread-*") == []
