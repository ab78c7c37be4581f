"""Sleeps and signals."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from onceproof import (
    InvalidCall,
    NotApplied,
    NotFound,
    OperationFailed,
    SetupError,
    StaleDecision,
    current_operation,
)
from onceproof.testing import drain

HOUR, DAY = 3_600, 86_400


@pytest.fixture
def order(once, provider):
    @once.task(key="order:{n}", effect="steps", max_retries=0)
    def order(n, timeout=DAY):
        op = current_operation()
        op.step("charge", provider.charge)
        try:
            paid = op.wait_for("paid", timeout)
        except TimeoutError:
            paid = "timed out"
        op.sleep("cooling off", HOUR)
        op.step("mail", provider.mail)
        return paid

    return order


@pytest.fixture
def sql(once, module_sandbox):
    schema = once._services.runtime.database.schema
    with psycopg.connect(module_sandbox.database_url) as connection:
        connection.execute(f'SET search_path = "{schema}"')
        connection.commit()
        yield connection


@pytest.mark.parametrize(
    "duration",
    [lambda: HOUR, lambda: timedelta(hours=1), lambda: datetime.now(UTC) + timedelta(hours=1)],
)
def test_sleep_ends_at_the_time_that_was_fixed_first_and_spends_no_retry(once, provider, duration):
    retries = []

    @once.task(bind=True, key="nap:{n}", effect="steps", max_retries=0)
    def nap(self, n):
        op = current_operation()
        retries.append(self.request.retries)
        op.step("before", provider.before)
        op.sleep("nap", duration() if op.attempt == 1 else -1)
        return op.step("after", provider.after)

    result = nap.delay(1)
    drain(seconds=HOUR - 60)
    sleeping = once.operations.get("nap:1")
    assert (sleeping.state, sleeping.maybe_applied, sleeping.error) == ("pending", False, None)
    assert (provider.applied, result.state) == (["before"], "PENDING")
    drain(seconds=120)
    assert result.get(5) == "after-id"
    assert (provider.calls, retries) == (["before", "after"], [0, 0])


@pytest.mark.parametrize("ends_with", ["return", "step", "error"])
def test_body_that_swallows_its_suspension_can_neither_start_a_step_nor_end(
    once, provider, state, ends_with
):
    @once.task(key="nap:{n}", effect="steps")
    def nap(n):
        op = current_operation()
        with suppress(BaseException):
            op.sleep("nap", HOUR)
        if ends_with == "error":
            raise ValueError
        return ends_with == "step" and op.step("after", provider.after)

    nap.delay(1)
    drain(seconds=60)
    assert (state("nap:1"), provider.calls) == ("pending", [])
    drain()
    assert state("nap:1") == ("failed" if ends_with == "error" else "succeeded")


def test_suspension_passes_through_autoretry_and_fires_no_hook(once):
    told = []

    @once.task(
        key="nap:{n}",
        effect="steps",
        autoretry_for=(Exception,),
        max_retries=0,
        on_retry=lambda *_: told.append("retry"),
        on_failure=lambda *_: told.append("failure"),
        on_success=lambda *_: told.append("success"),
    )
    def nap(n):
        for day in range(5):
            current_operation().sleep(f"day {day}", DAY)

    nap.apply_async((1,), expires=60)
    drain()
    assert told == ["success"]


@pytest.mark.parametrize("is_early", [False, True])
def test_first_signal_stands_whether_it_comes_before_the_wait_or_after(once, order, is_early):
    result = order.delay(1)
    if not is_early:
        drain(seconds=60)
    assert once.operations.signal("order:1", "paid", {"at": "noon"}) is True
    assert once.operations.signal("order:1", "paid", {"at": "night"}) is False
    drain(seconds=2 * HOUR)
    assert result.get(5) == {"at": "noon"}
    assert once.operations.signal("order:1", "paid") is False


def test_signal_between_the_look_and_the_suspension_wakes_its_waiter(once):
    @once.task(key="wait:{n}", effect="steps")
    def wait(n):
        try:
            return current_operation().wait_for("paid")
        finally:
            once.operations.signal("wait:1", "paid", "just in time")

    result = wait.delay(1)
    drain(seconds=1)
    assert result.get(5) == "just in time"


def test_time_out_that_came_first_holds_on_every_replay(once, order):
    result = order.delay(1)
    drain(seconds=DAY + 60)
    assert once.operations.signal("order:1", "paid", "late") is False
    drain()
    assert result.get(5) == "timed out"
    assert "operation.late_signal" in [event.type for event in once.events.list(key="order:1")]


def test_signal_does_not_cut_a_sleep_short(once, order, provider):
    order.delay(1, timeout=0)
    drain(seconds=60)
    assert once.operations.signal("order:1", "cooling off")
    drain(seconds=60)
    assert provider.applied == ["charge"]


def test_drain_leaves_a_wait_with_no_time_out_waiting(once, order, state):
    result = order.delay(1, timeout=None)
    drain()
    assert (state("order:1"), once.operations.get("order:1").attempt) == ("pending", 1)
    once.operations.signal("order:1", "paid", "x" * 200_000)
    drain()
    assert result.get(5) == "x" * 200_000


def test_signal_is_part_of_the_callers_transaction(once, order, sql, state):
    result = order.delay(1, timeout=None)
    drain()
    assert once.operations.signal("order:1", "paid", "rolled back", session=sql)
    sql.rollback()
    drain()
    assert state("order:1") == "pending"
    assert once.operations.signal("order:1", "paid", "kept", session=sql)
    sql.commit()
    drain()
    assert result.get(5) == "kept"


def test_sql_function_signals_and_says_why_it_cannot(order, sql):
    sql.autocommit = True
    result = order.delay(1, timeout=None)
    drain()
    send = "SELECT signal(%s, %s, %s::jsonb)"
    refused = {
        ("nobody", "paid", "1"): "NotFound",
        ("order:1#charge", "paid", "1"): "InvalidCall",
        ("order:1", " ", "1"): "InvalidCall: A name",
        ("order:1", "paid", f'"{"x" * 2**20}"'): "max_result_bytes",
    }
    for arguments, says in refused.items():
        with pytest.raises(psycopg.Error, match=says):
            sql.execute(send, arguments)
    made = [sql.execute(send, ("order:1", "paid", '{"by": "sql"}')).fetchone() for _ in "12"]
    assert made == [(True,), (False,)]
    drain()
    assert result.get(5) == {"by": "sql"}
    with pytest.raises(psycopg.Error, match="has ended succeeded"):
        sql.execute(send, ("order:1", "other", None))


def test_signal_that_cannot_be_delivered_is_refused_by_name(once, order):
    @once.task(key="plain:{n}")
    def plain(n):
        raise NotApplied(countdown=DAY)

    order.delay(1)
    plain.delay(1)
    drain(seconds=1)
    signal = once.operations.signal
    with pytest.raises(NotFound, match="order:2"):
        signal("order:2", "paid")
    with pytest.raises(InvalidCall, match="steps"):
        signal("plain:1", "paid")
    with pytest.raises(InvalidCall, match=r"'paid' is larger"):
        signal("order:1", "paid", "x" * 2**21)
    with pytest.raises(InvalidCall, match="serialised"):
        signal("order:1", "paid", object())
    with pytest.raises(InvalidCall, match="A name"):
        signal("order:1", "")
    once.operations.cancel("order:1")
    with pytest.raises(StaleDecision, match="has ended aborted"):
        signal("order:1", "paid")


@pytest.mark.parametrize(
    "duration",
    [
        -1,
        float("nan"),
        float("inf"),
        1e12,
        "60",
        True,
        timedelta(-1),
        datetime.fromisoformat("2030-01-01"),
    ],
)
@pytest.mark.parametrize("method", ["sleep", "wait_for"])
def test_duration_that_makes_no_sense_is_refused_by_name(once, method, duration):
    @once.task(effect="steps")
    def nap():
        getattr(current_operation(), method)("pause", duration)

    with pytest.raises(InvalidCall, match="'pause'"):
        nap()


def test_misplaced_wait_or_undo_is_refused(once, provider):
    @once.task(effect="steps")
    def twice():
        current_operation().sleep("a", 0)
        current_operation().step("a", provider.a)

    @once.task(effect="steps")
    def inside():
        op = current_operation()
        op.step("a", lambda _: op.sleep("b", 1), effect="transactional")

    @once.task(effect="transactional")
    def plain():
        current_operation().step("a", provider.a, undo=provider.b)

    @once.task(effect="steps")
    def misfit():
        current_operation().step("a", provider.a, undo=lambda step: None)

    @once.task(effect="steps")
    def takes_nothing():
        current_operation().step("a", lambda: None)

    with pytest.raises(SetupError, match="takes the step"):
        takes_nothing()
    with pytest.raises(InvalidCall, match="'a' is used twice"):
        twice()
    for task, says in [(inside, "inside the step"), (plain, "undos"), (misfit, "undo must be")]:
        with pytest.raises(SetupError, match=says):
            task()
    with pytest.raises(SetupError, match="undo is an option of op"):
        once.task(undo=provider.b, name="whole")(lambda: None)
    assert provider.calls == []


def test_step_on_another_thread_finishes_before_the_workflow_sleeps(once, provider, state):
    has_begun, is_asleep = threading.Event(), threading.Event()

    def slow(step):
        has_begun.set()
        is_asleep.wait(10)
        return provider.slow(step)

    @once.task(key="both:{n}", effect="steps")
    def both(n):
        op = current_operation()
        beside = threads.submit(op.step, "slow", slow)
        has_begun.wait(10)
        try:
            op.sleep("nap", HOUR)
        finally:
            threading.Timer(0.05, is_asleep.set).start()
        return beside.result()

    with ThreadPoolExecutor() as threads:
        result = both.delay(1)
        drain()
    assert (result.get(5), provider.calls) == ("slow-id", ["slow"])


def test_async_body_sleeps_and_waits(once, provider):
    @once.task(key="order:{n}", effect="steps")
    async def order(n):
        op = current_operation()
        await op.step_async("charge", provider.charge)
        await op.sleep_async("first", HOUR)
        op.sleep("second", HOUR)
        await op.sleep("third", HOUR)
        return await op.wait_for_async("paid")

    result = order.delay(1)
    drain()
    once.operations.signal("order:1", "paid", 7)
    drain()
    assert (result.get(5), provider.calls) == (7, ["charge"])


def test_eager_call_skips_sleeps_and_says_when_it_needs_a_signal(once, order):
    with pytest.raises(OperationFailed, match="waits for the signal 'paid'"):
        order.apply((1,)).get()
    once.operations.signal("order:1", "paid", "noon")
    assert order.apply((1,)).get() == "noon"


def test_forget_erases_a_signals_data_and_a_steps_error(once, provider, sql):
    @once.task(key="order:{n}", effect="steps")
    def order(n):
        op = current_operation()
        op.step("mail", provider.mail, undo=provider.unmail)
        op.step(op.wait_for("paid") and "charge", provider.charge)

    provider.fails["charge"] = [NotApplied("card of a private person", retry=False)]
    order.delay(1)
    once.operations.signal("order:1", "paid", "a private person")
    drain()
    found = (
        "SELECT count(*) FROM (SELECT o::text FROM operations o UNION ALL SELECT w::text FROM"
        " waits w UNION ALL SELECT e::text FROM events e) t(row) WHERE row ~ 'private person'"
    )
    assert sql.execute(found).fetchone() > (2,)
    once.operations.forget("order:1")
    assert sql.execute(found).fetchone() == (0,)


def test_retries_that_are_spent_between_different_waits_do_not_add_up(once, provider, state):
    @once.task(key="renew:{n}", effect="steps", max_retries=1)
    def renew(n):
        for month in ("may", "june", "july"):
            current_operation().step(month, getattr(provider, month))
            current_operation().sleep(f"after {month}", 30 * DAY)

    provider.fails = {month: [NotApplied("busy")] for month in ("may", "june", "july")}
    renew.delay(1)
    drain()
    assert (state("renew:1"), provider.applied) == ("succeeded", ["may", "june", "july"])


@pytest.mark.parametrize("form", ["in a branch", "beside a branch", "after the branches"])
def test_wait_for_a_signal_is_refused_where_it_would_hold_up_other_work(once, provider, form):
    @once.task(key="order:{n}", effect="steps")
    async def order(n):
        op = current_operation()
        if form == "in a branch":
            await asyncio.gather(op.wait_for_async("paid"))
        await asyncio.gather(op.step_async("ask", provider.ask), op.sleep_async("nap", HOUR))
        beside = asyncio.create_task(asyncio.sleep(60 if form == "beside a branch" else 0))
        if form == "after the branches":
            await beside
        try:
            await op.wait_for_async("paid")
        finally:
            beside.cancel()

    order.delay(1)
    drain()
    found = once.operations.get("order:1")
    if form == "after the branches":
        assert "the signal 'paid'" in found.waits_for
    else:
        assert (found.state, "beside other work" in found.error) == ("failed", True)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("method", ["step_async", "sleep_async", "wait_for_async"])
def test_call_that_is_never_awaited_stops_the_workflow(once, provider, method, is_last):
    @once.task(key="order:{n}", effect="steps")
    async def order(n):
        op = current_operation()
        getattr(op, method)("charge", provider.charge if method == "step_async" else 5)
        if not is_last:
            await op.step_async("ship", provider.ship)

    order.delay(1)
    drain()
    failed = once.operations.get("order:1")
    assert (failed.state, provider.calls) == ("failed", [])
    assert f"op.{method}('charge') was never awaited" in failed.error


def test_failed_workflow_keeps_a_signal_for_its_retry(once, order, provider):
    provider.fails["charge"] = [NotApplied("a bad deploy", retry=False)]
    order.delay(1)
    drain()
    assert once.operations.signal("order:1", "paid", "meanwhile")
    once.operations.retry(once.operations.get("order:1"))
    drain(seconds=60)
    assert once.operations.get("order:1").error is None
    drain()
    assert once.operations.get("order:1").result == "meanwhile"
