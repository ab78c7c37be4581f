"""Work that is due later costs nothing now. Postgres counts the rows that are read."""

from collections import Counter

import pytest

from onceproof.models import operations, outbox_writes, transitions
from onceproof.models.postgres.statement import Statement

LATER = 2_000
DAY = 86_400


@pytest.fixture
def bulky(sandbox):
    return sandbox.load("apps.bulky")


def move_clock(sandbox, days):
    sandbox.sql(
        "CREATE OR REPLACE FUNCTION {schema}.clock() RETURNS timestamptz LANGUAGE sql STABLE "
        f"AS $$ SELECT statement_timestamp() + interval '{days} days' $$"
    )


def rows_read(bulky, work):
    """`work` gets an executor."""
    with bulky.once._runtime.database.atomic() as transaction:
        [(before,)] = transaction.run(READ)
        work(transaction)
        [(after,)] = transaction.run(READ)
    return after - before


READ = Statement("""
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = '{schema}'::regnamespace
""")


def take_turn(key):
    def work(executor):
        outbox_writes.wake_for_seats(executor, ["tenant:one"])
        assert transitions.claim(
            executor,
            operations.read(executor, key),
            transitions.Claimant(key, "{}", 60, "worker"),
            needs_approval=False,
            concurrency_limit=1,
            out_of_turn=False,
        )

    return work


def schedule(bulky):
    return bulky.once.enqueue_many([bulky.ordered.s(n).set(countdown=DAY) for n in range(LATER)])


def relay_all(bulky):
    broker, relay = bulky.once._runtime.new_relay("test")
    while relay.run_once():
        pass
    broker.close()


@pytest.mark.parametrize("statistics", ["none", "fresh"])
def test_a_seat_is_found_without_reading_what_is_due_tomorrow(bulky, sandbox, statistics):
    schedule(bulky)
    bulky.once.enqueue(bulky.ordered.s(-1))
    if statistics == "fresh":
        sandbox.sql("ANALYZE")
    assert rows_read(bulky, take_turn("ordered:-1")) < 50


def test_when_they_have_come_due_each_still_reads_only_the_head_of_the_line(bulky, sandbox):
    schedule(bulky)
    move_clock(sandbox, 2)
    relay_all(bulky)
    sandbox.sql("VACUUM")
    assert rows_read(bulky, take_turn("ordered:0")) < 50


def test_one_that_has_come_due_keeps_its_place_before_later_ones(bulky, sandbox):
    bulky.once.enqueue_many([bulky.ordered.s(0).set(countdown=DAY), bulky.ordered.s(1)])
    move_clock(sandbox, 2)
    with pytest.raises(AssertionError):
        rows_read(bulky, take_turn("ordered:1"))
    rows_read(bulky, take_turn("ordered:0"))


def prune(bulky, age=0):
    retention = bulky.once._runtime.retention
    return sum(retention.prune(retention.forecast(age, drop_keys=False).cutoff), Counter())


def test_prune_passes_scheduled_work_once_and_comes_back_when_it_has_ended(bulky, sandbox):
    schedule(bulky)
    assert prune(bulky) == Counter(examined=LATER)
    bulky.store(0, "now")
    answered = "DELETE FROM {schema}.outbox WHERE key IN ('store:0', 'ordered:7')"
    sandbox.sql(answered)
    done = prune(bulky)
    assert done["operations"] == 1
    assert done["examined"] == done["events"] < 5

    move_clock(sandbox, 2)
    bulky.once.operations.cancel("ordered:7")
    sandbox.sql(answered)
    assert prune(bulky, DAY) == Counter()
    assert prune(bulky) == Counter(operations=1, events=2, examined=2)
    assert bulky.once.events.list(key="ordered:7") == []
    assert sandbox.sql("SELECT count(*) FROM {schema}.spared_events") == [(LATER - 1,)]


def test_prune_passes_once_the_old_events_of_work_that_ended_lately(bulky, sandbox):
    bulky.once.enqueue(bulky.store.s(0, "long ago"))
    move_clock(sandbox, 10)
    bulky.once.operations.cancel("store:0")
    sandbox.sql("DELETE FROM {schema}.outbox")
    assert prune(bulky, DAY) == Counter(examined=1)
    assert prune(bulky, DAY) == Counter()
    move_clock(sandbox, 20)
    assert prune(bulky, DAY)["operations"] == 1
    assert bulky.once.events.list() == []
    assert sandbox.sql("SELECT * FROM {schema}.spared_events") == []
