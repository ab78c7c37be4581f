"""Rates and `Throttled`."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from onceproof import InvalidKey, SetupError, Throttled, current_operation
from onceproof.jobs.definitions.rates import Rate
from onceproof.jobs.flow import pacing
from onceproof.jobs.flow.releases import Releases
from onceproof.models.flow import held_messages
from onceproof.testing import drain


def busiest(times, period):
    return max(sum(first <= other < first + period for other in times) for first in times)


def test_tasks_that_share_a_key_keep_to_its_rate_and_use_it(once, define, now, counts):
    starts = []
    tasks = [
        define(lambda n: starts.append(now()), name=name, rate="5/m", rate_key="bank")
        for name in ("pay", "refund")
    ]
    once.enqueue_many([task.s(n) for n in range(15) for task in tasks])
    drain()
    assert (counts(), busiest(starts, 60)) == ({"succeeded": 30}, 5)
    assert starts[-1] - starts[0] < 5 * 60 / 0.95


def test_backlog_of_one_key_waits_in_order_and_delays_no_other(once):
    started = []

    @once.task(key="call:{tenant}:{n}", rate="2/h", rate_key="tenant:{tenant}")
    def call(tenant, n):
        started.append((tenant, n))

    for n in range(6):
        call.delay("big", n)
    drain(seconds=1)
    call.delay("small", 0)
    drain(seconds=1)
    assert started == [("big", 0), ("big", 1), ("small", 0)]
    waits_for = once.operations.get("call:big:2").waits_for
    assert waits_for == "It waits for its turn under the rate key 'tenant:big', at 2/h."
    once.operations.cancel("call:big:3")
    drain()
    assert started[3:] == [("big", 2), ("big", 4), ("big", 5)]


def test_steps_of_many_workflows_keep_to_one_rate(once, now, counts):
    starts = []

    @once.task(effect="steps", max_retries=0)
    def flow():
        for name in "ab":
            current_operation().step(name, lambda _: starts.append(now()), rate="3/m", rate_key="x")

    once.enqueue_many([flow.s() for _ in range(6)])
    drain()
    assert (counts(), len(starts), busiest(starts, 60)) == ({"succeeded": 6}, 12, 3)


@pytest.mark.parametrize("options", [{}, {"rate_key": "bank"}, {"rate": "100/s"}])
@pytest.mark.parametrize("in_a_step", [False, True])
def test_throttled_spends_no_retry_and_holds_all_under_its_key(
    once, now, counts, options, in_a_step
):
    calls = []

    def call(_step=None):
        calls.append(now())
        if len(calls) <= 3:
            raise Throttled("120")

    @once.task(effect="steps" if in_a_step else "at_most_once", max_retries=0, **options)
    def pay():
        current_operation().step("call", call) if in_a_step else call()

    once.enqueue_many([pay.s() for _ in range(5)])
    drain(seconds=100)
    assert len(calls) == 1
    assert sum("throttled" in (it.waits_for or "") for it in once.operations.list()) == 4
    drain()
    assert (counts(), busiest(calls[:4], 120)) == ({"succeeded": 5}, 1)


def test_waiting_does_not_begin_the_key_window(once, counts):
    errors = [Throttled(3_000), TimeoutError()]

    @once.task(
        effect="idempotent", key_window=600, autoretry_for=(Exception,), default_retry_delay=5
    )
    def pay():
        if errors:
            raise errors.pop(0)

    pay.delay()
    drain()
    assert counts() == {"succeeded": 1}


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (2.5, 2.5),
        (" 30 ", 30),
        (b"30", 30),
        (timedelta(minutes=1), 60),
        (-5, 0.1),
        ("9" * 400, 3_600),
        (10**400, 3_600),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 3_600),
        ("Wed, 21 Oct 2015 07:28:00 GMT", 0.1),
        *[(nonsense, 10) for nonsense in (None, "", "soon", "nan", [], "\0")],
    ],
    ids=lambda given: repr(given)[:30],
)
def test_retry_after_is_taken_as_it_came_and_is_capped(given, seconds):
    assert Throttled(given).retry_after == Throttled(*Throttled(given).args).retry_after == seconds


def test_retry_after_may_be_a_date():
    header = format_datetime(datetime.now(UTC) + timedelta(minutes=30), usegmt=True)
    assert 1_500 < Throttled(header).retry_after <= 1_800


@pytest.mark.parametrize(
    ("options", "says"),
    [
        *[({"rate": it}, "rate must be") for it in (10, "10", "0/s", "0.5/s", "5/0m", "1/week")],
        ({"ordered": True}, "concurrency_key"),
        ({"ordered": True, "concurrency_key": "c:{n}", "concurrency_limit": 2}, "limit of 1"),
        ({"debounce": 5}, "needs a key"),
        ({"debounce": -1, "key": "k:{n}"}, "debounce must be"),
        ({"debounce": 5, "key": "k:{n}", "review": True}, "review"),
        ({"breaker": 0}, "breaker must be"),
        ({"rate_key": "k:{missing}"}, "missing"),
    ],
)
def test_flow_options_that_make_no_sense_are_refused_when_defined(once, define, options, says):
    with pytest.raises((SetupError, InvalidKey), match=says):
        define(lambda n: None, name="bad", **options)


def test_two_rates_for_one_key_are_refused(once, define):
    once.app.finalize()
    define(lambda n: None, name="pay", rate="60/m", rate_key="bank")
    define(lambda n: None, name="same", rate="60 / minute", rate_key="bank")
    with pytest.raises(SetupError, match="'bank' the rate 2/s, and pay gives it 60/m"):
        define(lambda n: None, name="refund", rate="2/s", rate_key="bank")


def test_start_that_has_missed_its_period_waits_for_another(once, sql):
    database, rate = once._services.runtime.database, Rate(1, 0.2)
    stalled = pacing.take_turn(database, "rate:x", rate, "a")
    pacing.take_turn(database, "rate:x", rate, "b", patience=1)
    [(second,)] = sql("SELECT at FROM {schema}.starts WHERE number = 2")
    stalled.begin(database)
    [(began,)] = sql("SELECT {schema}.clock()")
    assert (began - second).total_seconds() >= rate.period


def test_what_a_gate_lets_through_goes_first_and_does_not_pile_up(once, define, sql, counts):
    database = once._services.runtime.database
    call, plain = define(lambda n: None, name="call", rate="2/h"), define(lambda n: None)
    once.enqueue_many([call.s(n) for n in range(6)])
    drain(seconds=1)
    once.enqueue_many([plain.s(n) for n in range(3)])
    held_messages.let_through(database, "rate:call", 2, held_messages.End.OLDEST, is_counted=True)
    line = "SELECT task = 'call', gate FROM {schema}.outbox WHERE state = 'due' ORDER BY since, id"
    assert sql(line) == [(True, "rate:call")] * 2 + [(False, None)] * 3
    assert held_messages.on_their_way(database, "rate:call", 3600, also_running=True) == 2
    assert held_messages.on_their_way(database, "rate:call", 0, also_running=True) == 0
    assert {gate for _, gate in sql(line)} == {None}
    drain()
    assert counts() == {"succeeded": 9}


@pytest.mark.parametrize(
    "other", [{"rate_key": "bank"}, {"rate": "50/s", "rate_key": lambda n: "bank"}]
)
def test_slowest_rate_that_is_given_to_a_key_binds_all_that_use_it(once, define, now, other):
    starts = []
    slow = define(lambda n: starts.append(now()), name="slow", rate="2/h", rate_key="bank")
    fast = define(lambda n: starts.append(now()), name="fast", **other)
    once.enqueue_many([task.s(n) for n in range(3) for task in (slow, fast)])
    drain()
    assert (len(starts), busiest(starts, 3_600)) == (6, 2)


@pytest.mark.parametrize("rate", [None, Rate(50, 1.0, "pay")])
def test_deploy_that_loosens_a_rate_frees_its_line(once, define, counts, rate):
    pay = define(lambda n: None, name="pay", rate="1/d")
    once.enqueue_many([pay.s(n) for n in range(5)])
    drain(seconds=10)
    assert counts() == {"succeeded": 1, "pending": 4}
    runtime = once._services.runtime
    runtime.definition_of("pay").rate = rate
    Releases(runtime.database, 0.0).tidy(runtime.definition_of)
    drain(seconds=10)
    assert counts() == {"succeeded": 5}
