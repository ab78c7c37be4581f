"""What the relay publishes for a concurrency key, one pass at a time and with no worker."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from onceproof.models import operations, outbox_writes, transitions
from support.waiting import eventually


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


def test_as_many_are_woken_as_there_are_free_seats_and_none_is_parked_again(shop, relay_once):
    shop.once.enqueue_many([shop.export.s("tenant", n) for n in range(5)])
    relay_once()
    for key in ("export:0", "export:1"):
        shop.once.operations.cancel(key)
    states = relay_once()
    assert [states[f"export:{n}"] for n in (2, 3, 4)] == ["sent", "sent", "parked"]


@pytest.fixture
def pack_once(shop, sandbox):
    """How many messages are in the broker after one pass, and the calls that they hold."""
    broker, relay = shop.once._runtime.new_relay("test", packs=True)

    def pack_once():
        relay.run_once()
        sent = sandbox.sql("SELECT key FROM {schema}.outbox WHERE state = 'sent' ORDER BY id")
        return sandbox.redis.llen("shop"), [int(key.partition(":")[2]) for (key,) in sent]

    yield pack_once
    broker.close()


def test_the_first_of_each_key_takes_along_what_the_relay_has_yet_to_reach(shop, pack_once):
    shop.once.enqueue_many([shop.index.s(n % 50, n) for n in range(600)])
    assert pack_once() == (50, list(range(500)))


def test_with_many_keys_the_packs_are_smaller(shop, sandbox, pack_once, monkeypatch):
    monkeypatch.setattr("onceproof.jobs.outbox.packs._MOST_FULL_PACKS", 2)
    shop.once.enqueue_many([shop.index.s(n % 4, n) for n in range(40)])
    assert pack_once() == (4, list(range(20)))


def test_a_pack_ends_before_a_message_that_waits_to_be_published_again(shop, sandbox, pack_once):
    shop.once.enqueue_many([shop.index.s("one", n) for n in range(5)])
    sandbox.sql("UPDATE {schema}.outbox SET since = now() + '1 h' WHERE key = 'index:3'")
    assert pack_once() == (1, [0, 1, 2])


def test_nothing_is_taken_along_while_the_seat_is_taken(shop, sandbox, pack_once):
    shop.once.enqueue(shop.index.s("one", 9).set(countdown=600))
    sandbox.sql("UPDATE {schema}.operations SET slot = 1")
    shop.once.enqueue_many([shop.index.s("one", n) for n in range(5)])
    assert pack_once() == (1, [0])


def test_a_message_that_another_relay_parks_meanwhile_leaves_no_gap(shop, sandbox, pack_once):
    shop.once.enqueue_many([shop.index.s("one", n) for n in range(5)])
    sandbox.sql("UPDATE {schema}.outbox SET state = 'parked' WHERE key <> 'index:0'")
    sandbox.sql("""
        CREATE OR REPLACE FUNCTION {schema}.clock() RETURNS timestamptz LANGUAGE plpgsql AS $$
        BEGIN
            IF strpos(current_query(), 'WITH heads') > 0 THEN
                PERFORM pg_advisory_xact_lock_shared(7);
            END IF;
            RETURN statement_timestamp();
        END $$""")
    waits = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objid = 7 AND NOT granted"
    with ThreadPoolExecutor(1) as thread, psycopg.connect(sandbox.database_url) as other:
        other.execute("SELECT pg_advisory_xact_lock(7)")
        sent = thread.submit(pack_once)
        eventually(lambda: sandbox.sql(waits), "the relay to begin taking along")
        sandbox.sql("UPDATE {schema}.outbox SET since = now() WHERE key = 'index:2'")
    assert sent.result() == (1, [0, 1, 2, 3, 4])


def test_an_open_transaction_on_the_head_of_a_concurrency_key_does_not_stop_the_relay(
    shop, sandbox, relay_once
):
    shop.once.enqueue_many([shop.sync.s("one", n) for n in range(2)])
    relay_once()
    sandbox.sql("UPDATE {schema}.outbox SET state = 'parked'")
    with psycopg.connect(sandbox.database_url) as session:
        session.execute("SET idle_in_transaction_session_timeout = '20s'")  # else a fault hangs
        shop.once.operations.cancel("sync:0", session=session)
        shop.once.enqueue_many([shop.sync.s("one", 2), shop.charge.s(0)])
        assert relay_once()["charge:0"] == "sent"


class Seats:
    """Does to operations what workers with a given limit would."""

    def __init__(self, shop, sandbox):
        self.database, self.sandbox = shop.once._runtime.database, sandbox

    def claim(self, key, limit):
        seen, claimant = (
            operations.read(self.database, key),
            transitions.Claimant(key, "{}", 60, "w"),
        )
        options = {"needs_approval": False, "concurrency_limit": limit, "out_of_turn": False}
        assert transitions.claim(self.database, seen, claimant, **options)

    def park(self, key, limit):
        assert outbox_writes.wait_for_seat(
            self.database, operations.read(self.database, key), limit
        )

    def woken(self, at_least=1):
        outbox_writes.wake_for_seats(self.database, ["tenant:t"], at_least)
        due = "SELECT key FROM {schema}.outbox WHERE state = 'due' ORDER BY key"
        return [key for (key,) in self.sandbox.sql(due)]


def test_after_a_limit_is_lowered_a_refused_message_is_not_woken_again(shop, sandbox, relay_once):
    shop.once.enqueue_many([shop.export.s("t", n) for n in range(4)])
    relay_once()
    seats = Seats(shop, sandbox)
    seats.claim("export:0", 1)
    seats.park("export:1", 2)
    assert seats.woken() == ["export:1"]
    seats.park("export:1", 1)
    assert seats.woken() == []


def test_after_a_limit_is_raised_the_parked_backlog_uses_it(shop, sandbox, relay_once):
    shop.once.enqueue_many([shop.export.s("t", n) for n in range(6)])
    relay_once()
    seats = Seats(shop, sandbox)
    seats.claim("export:0", 4)
    assert seats.woken(at_least=4) == ["export:2", "export:3"]


def test_one_with_a_low_limit_is_not_woken_behind_one_with_a_high_limit(shop, sandbox, relay_once):
    shop.once.enqueue_many([shop.export.s("t", 0), shop.report.s("t", 1)])
    assert relay_once() == {"export:0": "sent", "report:1": "parked"}
    seats = Seats(shop, sandbox)
    seats.park("export:0", 2)
    assert seats.woken() == ["export:0"]
