"""`ordered` and `debounce`."""

import time

import pytest
from celery import chord, group

from onceproof import InvalidCall, NotApplied
from onceproof.models import transitions
from onceproof.models.flow import debounced
from onceproof.testing import drain


@pytest.mark.parametrize("error", [NotApplied("503"), TimeoutError()])
def test_later_operations_wait_for_one_that_is_retrying_or_unknown(once, error):
    sent, errors = [], [error]

    @once.task(key="hook:{tenant}:{n}", concurrency_key="tenant:{tenant}", ordered=True)
    def hook(tenant, n):
        if (tenant, n) == ("a", 1) and errors:
            raise errors.pop()
        sent.append(f"{tenant}{n}")

    once.enqueue_many([hook.s(tenant, n) for n in range(4) for tenant in "ab"])
    drain(seconds=60)
    assert sorted(sent) == ["a0", "b0", "b1", "b2", "b3"]
    assert once.operations.get("hook:a:2").waits_for == (
        "It waits for a seat under the concurrency key 'tenant:a', which 'hook:a:1' holds."
    )
    if isinstance(error, TimeoutError):
        once.operations.resolve(once.operations.get("hook:a:1"), "run_again", by="on-call")
    drain()
    assert sent[5:] == ["a1", "a2", "a3"]


@pytest.mark.parametrize("ends", ["failed", "cancelled"])
def test_one_that_has_ended_lets_the_next_go(once, counts, ends):
    @once.task(key="hook:{n}", concurrency_key="all", ordered=True, rate="100/m")
    def hook(n):
        if n == 0:
            raise NotApplied(retry=ends != "failed")

    once.enqueue_many([hook.s(n) for n in range(3)])
    drain(seconds=10)
    once.operations.cancel("hook:0")
    drain(seconds=10)
    assert counts() == {ends: 1, "succeeded": 2}


def test_retry_that_meets_a_pause_at_its_claim_does_not_wait_for_its_own_seat(
    once, counts, monkeypatch
):
    errors, claim = [NotApplied("503")], transitions.claim

    @once.task(name="hook", key="hook:{n}", concurrency_key="all", ordered=True)
    def hook(n):
        if errors:
            raise errors.pop()

    def claim_just_after_a_pause(executor, seen, *args, **options):
        if seen.attempt == 1:
            monkeypatch.setattr(transitions, "claim", claim)
            once.operations.pause("hook", by="on-call")
        return claim(executor, seen, *args, **options)

    monkeypatch.setattr(transitions, "claim", claim_just_after_a_pause)
    once.enqueue_many([hook.s(n) for n in range(2)])
    drain()
    assert counts() == {"pending": 2}
    once.operations.resume("hook", by="on-call")
    drain()
    assert counts() == {"succeeded": 2}


@pytest.fixture
def runs():
    return []


@pytest.fixture
def index(once, runs):
    @once.task(name="index", key="index:{product}", debounce=1000, effect="idempotent")
    def index(product, version, then=None):
        if then == "call again":
            index.delay(product, version + 1)
        if then == "fail" and "failed" not in runs:
            runs.append("failed")
            raise NotApplied(countdown=3000)
        runs.append((product, version))
        return version

    return index


@pytest.mark.parametrize("how", ["delay", "enqueue", "many", "sql", "broker", "chord"])
def test_calls_merge_into_one_run_with_the_latest_arguments(
    once, define, index, runs, sql, counts, how
):
    def send(version):
        if how == "sql":
            sql(f"SELECT {{schema}}.enqueue('index', 'index:7', '[7, {version}]')")
        elif how == "many":
            once.enqueue_many([index.s(7, 0), index.s(7, version)], group="all")
        elif how == "enqueue":
            assert once.enqueue(index.s(7, version)).created is (version == 1)
        elif how == "chord":
            return chord([index.s(7, 0), index.s(7, version)], most.s())()
        else:
            return index.delay(7, version)
        return None

    most = define(max, name="most")
    index.durable = how != "broker"
    results = []
    for version in (1, 2, 3):
        results.append(send(version))
        drain(seconds=800)
    assert runs == []
    drain(seconds=300)
    assert runs == [(7, 3)]
    assert [result.get(5) if result else 3 for result in results] == [3, 3, 3]
    assert [it.key for it in once.operations.list(task="index")] == ["index:7@1"]
    assert set(counts()) == {"succeeded"}


def test_steady_stream_runs_ten_periods_after_its_first_call(index, runs):
    for version in range(14):
        index.delay(7, version)
        drain(seconds=800)
    assert runs == [(7, 12)]
    drain()
    assert runs == [(7, 12), (7, 13)]


def test_call_after_the_run_began_makes_the_next_run(once, index, runs):
    index.delay(7, 1, "call again")
    index.delay(8, 1)
    drain()
    assert runs == [(7, 1), (8, 1), (7, 2)]
    first, latest = once.operations.get("index:7@1"), once.operations.get("index:7")
    assert latest.key == "index:7@2"
    assert first.idempotency_key != latest.idempotency_key


def test_next_run_waits_for_one_that_is_retrying(once, index, runs):
    index.delay(7, 1, "fail")
    drain(seconds=1100)
    index.delay(7, 2)
    drain(seconds=1500)
    assert runs == ["failed"]
    drain()
    assert runs == ["failed", (7, 1), (7, 2)]


def test_eager_calls_each_run(index, runs):
    assert [index.apply((7, version)).get() for version in (1, 2)] == [1, 2]


def test_canvas_locks_its_subjects_in_one_order_so_that_two_cannot_deadlock(
    once, define, monkeypatch
):
    locked, lock = [], debounced.lock_latest
    index = define(lambda n: n, key="index:{n}", effect="idempotent", debounce=5)
    monkeypatch.setattr(debounced, "lock_latest", lambda on, it: locked.append(it) or lock(on, it))
    result = group(index.s(n) for n in (3, 1, 2)).delay()
    assert locked == ["index:1", "index:2", "index:3"]
    drain()
    assert result.get(5) == [3, 1, 2]


@pytest.mark.parametrize("how", ["revoke", "expires"])
def test_first_caller_who_backs_out_does_not_drop_the_calls_of_others(index, runs, how):
    first = index.apply_async((7, 1), expires=1 if how == "expires" else None)
    later = index.delay(7, 2)
    if how == "revoke":
        first.revoke()
    else:
        time.sleep(1.1)  # Celery goes by the real clock
    drain()
    assert (runs, later.get(5)) == ([(7, 2)], 2)


def test_cancel_takes_the_subject(once, index, runs):
    index.delay(7, 1)
    assert once.operations.cancel("index:7").key == "index:7@1"
    drain()
    assert runs == []


def test_failed_run_is_not_retried_over_a_later_one(once):
    @once.task(key="index:{product}", debounce=1000)
    def index(product):
        raise NotApplied(retry=False)

    for _ in range(2):
        index.delay(7)
        drain()
    with pytest.raises(InvalidCall, match="'index:7@2' has newer arguments"):
        once.operations.retry(once.operations.get("index:7@1"))
    assert once.operations.retry(once.operations.get("index:7@2")).state == "pending"
