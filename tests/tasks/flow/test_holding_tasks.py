"""The breaker, `pause`, `Declined`, and the hold after a restore."""

import pytest

from onceproof import Declined, NotFound, current_operation
from onceproof.jobs.flow import breaker, pacing
from onceproof.jobs.outbox.holder import Holder
from onceproof.models import outbox_writes
from onceproof.models.outbox import Held
from onceproof.testing import drain


def told(once):
    found = once.events.list(key="pay")
    return [(event.type, event.data["reason"]) for event in found]


@pytest.mark.parametrize("in_a_step", [False, True])
def test_outage_of_ten_minutes_makes_few_unknown_and_needs_no_person(once, now, counts, in_a_step):
    applied, back_at = [], now() + 600

    def call(n):
        if now() < back_at:
            raise TimeoutError
        applied.append(n)

    @once.task(name="pay", key="pay:{n}", effect="steps" if in_a_step else "at_most_once")
    def pay(n):
        if not in_a_step:
            return call(n)
        current_operation().step("note", lambda _: None, effect="transactional")
        return current_operation().step("call", lambda _: call(n))

    once.enqueue_many([pay.s(n) for n in range(50)])
    drain(seconds=300)
    waiting = once.operations.list("pending")
    assert all("breaker" in it.waits_for and it.attempt == 0 for it in waiting)
    drain()
    assert 20 < counts()["outcome_unknown"] <= 36
    assert len(applied) == len(set(applied)) == 50 - counts()["outcome_unknown"]
    assert told(once) == [("task.held", "breaker"), ("task.released", "breaker")]


def test_run_of_bad_jobs_holds_the_good_ones_for_a_few_probes_only(once, define):
    tried = []
    pay = define(lambda n: tried.append(n) or 1 / (n >= 90), breaker=5)
    once.enqueue_many([pay.s(n) for n in range(120)])
    for _ in range(20):
        if set(tried) >= set(range(90, 120)):
            break
        drain(seconds=5)
    before_the_last_good = tried[: max(tried.index(n) for n in range(90, 120))]
    assert sum(n < 90 for n in before_the_last_good) < 30


@pytest.mark.parametrize(
    ("options", "fails"), [({"breaker": None}, range(9)), ({"breaker": 3}, (0, 1, 3, 4, 6, 7))]
)
def test_only_failures_in_a_row_trip_a_breaker_that_is_on(once, counts, options, fails):
    @once.task(name="pay", **options)
    def pay(n):
        assert n not in fails

    once.enqueue_many([pay.s(n) for n in range(9)])
    drain(seconds=0)
    assert (counts()["outcome_unknown"], told(once)) == (len(fails), [])


@pytest.mark.parametrize(("options", "failed"), [({}, 25), ({"breaker": 20}, 20)])
def test_task_that_is_never_unknown_has_a_breaker_only_if_it_asks(
    once, define, counts, monkeypatch, options, failed
):
    monkeypatch.setattr(breaker, "_FIRST_PROBE_AFTER", 600)
    pay = define(lambda n: 1 / 0, effect="idempotent", key_window=None, **options)
    once.enqueue_many([pay.s(n) for n in range(25)])
    drain(seconds=0)
    assert counts()["failed"] == failed


def test_polling_trips_no_breaker(once, counts):
    @once.task(name="pay", bind=True, effect="idempotent", breaker=2, max_retries=9)
    def poll(self):
        if self.request.retries < 5:
            self.retry()

    poll.delay()
    drain()
    assert (counts(), told(once)) == ({"succeeded": 1}, [])


@pytest.mark.parametrize("options", [{}, {"durable": False}, {"effect": "idempotent", "batch": 5}])
@pytest.mark.parametrize("size", [3, 40])
def test_paused_task_starts_nothing_until_it_is_resumed(once, define, counts, options, size):
    done = []
    pay = define(done.append, name="pay", key="pay:{n}", **options)
    other = define(lambda n: None, name="other")
    assert [once.operations.pause(pay, by="on-call") for _ in "12"] == [True, False]
    for n in range(size):
        pay.delay(n)
    other.delay()
    drain()
    assert counts() == {"pending": size, "succeeded": 1}
    assert "on-call paused" in once.operations.get("pay:1").waits_for
    cancelled = once.operations.cancel("pay:0")
    drain()
    assert once.app.AsyncResult(cancelled.task_id).ready()
    assert [once.operations.resume("pay", by="on-call") for _ in "12"] == [True, False]
    drain(seconds=0)
    assert done == list(range(1, size))
    assert told(once) == [("task.held", "paused"), ("task.released", "resumed")]


def test_resume_closes_the_breaker(once, define, counts, monkeypatch):
    monkeypatch.setattr(breaker, "_FIRST_PROBE_AFTER", 600)
    pay = define(lambda n: 1 / (n > 1), name="pay", breaker=2)
    once.enqueue_many([pay.s(n) for n in range(5)])
    drain(seconds=0)
    assert counts() == {"outcome_unknown": 2, "pending": 3}
    once.operations.resume("pay", by="on-call")
    drain(seconds=0)
    assert counts() == {"outcome_unknown": 2, "succeeded": 3}


def test_pausing_an_unknown_task_names_the_nearest(once, define):
    define(lambda n: None, name="shop.charge")
    with pytest.raises(NotFound, match=r"Did you mean 'shop\.charge'"):
        once.operations.pause("charge", by="on-call")


@pytest.mark.parametrize("in_a_step", [False, True])
def test_decline_after_a_time_out_is_failed_and_a_retry_has_a_new_provider_key(once, in_a_step):
    errors, keys = [TimeoutError(), Declined("no funds")], []
    options = {"effect": "idempotent", "autoretry_for": (TimeoutError,)}

    def call(operation):
        keys.append(operation.idempotency_key)
        if errors:
            raise errors.pop(0)

    @once.task(key="pay:{n}", **({"effect": "steps"} if in_a_step else options))
    def pay(n):
        op = current_operation()
        op.step("call", call, **options) if in_a_step else call(op)

    result = pay.delay(1)
    drain()
    with pytest.raises(Declined, match="no funds"):
        result.get(5)
    once.operations.retry(once.operations.get("pay:1"))
    drain()
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("knows_by", ["its memory", "redis"])
def test_what_a_restore_has_made_pending_again_waits_for_a_person(once, define, sql, knows_by):
    done = []
    pay = define(lambda n: done.append(f"pay {n}"), name="pay", key="pay:{n}")
    note = define(lambda n: done.append("note"), name="note", effect="transactional")
    once.enqueue_many([pay.s(1), pay.s(2), note.s()])
    for table in ("operations", "outbox"):
        sql(f"CREATE TABLE {{schema}}.dumped_{table} AS TABLE {{schema}}.{table}")
    drain()
    if knows_by == "redis":
        witnesses = once._services.runtime.guard.claims.witnesses
        witnesses.forget().share()
    for table in ("operations", "outbox"):
        sql(f"DELETE FROM {{schema}}.{table}")
        sql(f"INSERT INTO {{schema}}.{table} TABLE {{schema}}.dumped_{table}")
    drain()
    pay.delay(3)
    drain()
    assert done[3:] == ["note", "pay 3"]
    assert "went back in time" in once.operations.get("pay:2").waits_for
    once.operations.cancel("pay:1")
    once.operations.resume("pay", by="on-call")
    drain()
    assert done[5:] == ["pay 2"]
    assert told(once) == [("task.held", "restore"), ("task.released", "resumed")]


def test_dropped_keys_are_no_restore(once, define, counts, sql):
    pay = define(lambda n: None, name="pay", key="pay:{n}")
    pay.delay(1)
    drain(seconds=10)
    list(once._services.runtime.retention.drop_keys(sql("SELECT {schema}.clock()")[0][0]))
    pay.delay(2)
    drain()
    assert (counts(), told(once)) == ({"succeeded": 1}, [])


def test_restore_between_the_checks_and_a_claim_is_noticed(once, define, sql, monkeypatch):
    done = []
    pay = define(done.append, name="pay", key="pay:{n}", rate="100/s")
    once.enqueue_many([pay.s(1), pay.s(2).set(countdown=60)])
    for table in ("operations", "outbox"):
        sql(f"CREATE TABLE {{schema}}.dumped_{table} AS TABLE {{schema}}.{table}")
    drain(seconds=1)
    take_turn = pacing.take_turn

    def restore_first(*arguments):
        monkeypatch.setattr(pacing, "take_turn", take_turn)
        for table in ("operations", "outbox"):
            sql(f"DELETE FROM {{schema}}.{table}")
            sql(f"INSERT INTO {{schema}}.{table} TABLE {{schema}}.dumped_{table}")
        return take_turn(*arguments)

    monkeypatch.setattr(pacing, "take_turn", restore_first)
    drain()
    assert (done, told(once)) == ([1], [("task.held", "restore")])


def test_steps_that_a_failover_has_lost_in_mid_attempt_are_not_applied_again(once, sql):
    done = []

    @once.task(name="pay", key="pay:{n}", effect="steps")
    def pay(n):
        op = current_operation()
        op.step("first", lambda _: done.append("first"))
        if done == ["first"]:
            sql("DELETE FROM {schema}.operations WHERE parent IS NOT NULL")
        op.step("second", lambda _: done.append("second"))
        op.sleep("a while", 60)

    pay.delay(1)
    drain()
    assert (done, told(once)) == (["first", "second"], [("task.held", "restore")])


def test_answer_from_before_a_restore_does_not_clear_the_restored_message(once, define, sql):
    made = once.enqueue(define(lambda n: None).s())
    outbox_writes.clear(once._services.runtime.database, [(made.key, made.task_id)])
    assert sql("SELECT key FROM {schema}.outbox") == [(made.key,)]


def test_worker_lets_go_of_what_a_restore_has_marked_as_its_own_again(once, define, sql):
    made = once.enqueue(define(lambda n: None).s())
    sql("UPDATE {schema}.outbox SET state = 'taken'")
    held = [Held(made.key, made.task_id, None)]
    holder = Holder(once._services.runtime.database, "worker", 60, lambda: held)
    holder.run_once()
    for table in ("holders", "outbox"):
        sql(f"CREATE TABLE {{schema}}.dumped_{table} AS TABLE {{schema}}.{table}")
    held.clear()
    holder.run_once()
    for table in ("holders", "outbox"):
        sql(f"DELETE FROM {{schema}}.{table}")
        sql(f"INSERT INTO {{schema}}.{table} TABLE {{schema}}.dumped_{table}")
    is_free = "SELECT holder IS NULL FROM {schema}.outbox"
    assert sql(is_free) == [(False,)]
    holder.run_once()
    assert sql(is_free) == [(True,)]
