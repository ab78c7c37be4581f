"""Async tasks in the caller's process: direct, eager, under `drain()` and `assert_crash_safe`."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pydantic
import pytest
from sqlalchemy import text

from onceproof import NotApplied, OutcomeUnknown, SetupError, current_operation
from onceproof.jobs.coroutines import awaiting
from onceproof.jobs.coroutines.lines import current_line
from onceproof.jobs.execution.context import CurrentOperation, serve
from onceproof.testing import assert_crash_safe, drain
from support.waiting import PATIENCE


class Suspended(BaseException):
    pass


@pytest.fixture
def sent():
    return []


@pytest.fixture
def run_steps(once):
    """Runs a body as a `steps` task, and returns the states of the task and of the named steps."""

    def run(body, *names):
        @once.task(key=lambda: "job", effect="steps", max_retries=0)
        async def job():
            return await body(current_operation())

        job.delay()
        drain()
        found = [once.operations.get(key) for key in ("job", *(f"job#{name}" for name in names))]
        return [operation and operation.state for operation in found]

    return run


def served(body, step):
    """With a stand-in for what is behind `op.step()`."""
    return serve(
        CurrentOperation("job", 1, 0, bool, None),
        body,
        flow=SimpleNamespace(step=step, note_unawaited=print),
    )


async def echo(value):
    await asyncio.sleep(0)
    return value


def test_direct_eager_and_drained_calls_give_the_result_once(once, app, sent):
    @once.task(key="mail:{n}")
    async def mail(n):
        sent.append(n)
        return echo(n)

    async def from_another_loop():
        return mail(2)

    assert [mail(1), mail(1), asyncio.run(from_another_loop())] == [1, 1, 2]
    mail.delay(3)
    assert [operation.result for operation in drain()][-1] == 3
    app.conf.task_always_eager = True
    assert mail.delay(4).get() == 4
    assert sent == [1, 2, 3, 4]


def test_a_coroutine_can_call_another_async_task(once, app, sent):
    app.conf.task_always_eager = True

    @once.task(bind=True)
    async def inner(self, n):
        sent.append(n)
        return self.request.args

    @once.task
    async def outer():
        with pytest.raises(SetupError, match="inner is called directly from an async body"):
            inner(0)
        return [list(inner.delay(1).result), list(await asyncio.to_thread(inner, 2))]

    assert (outer(), sent) == ([[1], [2]], [1, 2])


def test_autoretry_and_pydantic_are_around_the_work(once):
    class Order(pydantic.BaseModel):
        cents: int

    @once.task(
        key=lambda order: "x", effect="idempotent", autoretry_for=(TimeoutError,), pydantic=True
    )
    async def double(order: Order) -> Order:
        if await echo(current_operation().attempt) == 1:
            raise TimeoutError
        return Order(cents=order.cents * 2)

    double.delay({"cents": 2})
    drain()
    assert once.operations.get("x").result == {"cents": 4}


def test_any_awaitable_of_a_step_is_awaited(run_steps, sent):
    async def body(op):
        sent.append(await op.step_async("a", lambda step: echo(echo(1))))
        sent.append(await op.step_async("b", lambda step: asyncio.gather(echo(2), echo(3))))
        sent.append(await op.step_async("c", lambda step: {"x": echo(4)}))

    assert (run_steps(body), sent) == (["succeeded"], [1, [2, 3], {"x": 4}])


@pytest.mark.parametrize(
    "error",
    [
        Suspended(),
        SystemExit(3),
        KeyboardInterrupt(),
        TimeoutError(),
        BaseExceptionGroup("both", [Suspended(), ValueError()]),
    ],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("wrap", [lambda awaitable: awaitable, asyncio.gather])
def test_any_error_of_a_step_reaches_the_guard_unchanged(error, wrap):
    def step(*_):
        raise error

    async def body(op):
        await wrap(op.step_async("a", str))

    with pytest.raises(BaseException) as raised:  # noqa: PT011
        served(body, step)
    assert raised.value is error
    assert served(lambda _: echo("the loop goes on"), None) == "the loop goes on"


def test_a_step_knows_whether_the_body_itself_started_it():
    async def body(op):
        with ThreadPoolExecutor() as threads:
            return {
                "awaited": await op.step_async("a", str),
                "blocking": op.step("a", str),
                "task": await asyncio.create_task(op.step_async("a", str)),
                "to_thread": await asyncio.to_thread(op.step, "a", str),
                "thread": threads.submit(op.step, "a", str).result(),
            }

    own = current_line()

    def step(*_):
        return current_line() is own

    assert [way for way, is_own in served(body, step).items() if is_own] == ["awaited", "blocking"]
    assert served(lambda op: op.step("a", str), step) is True


@pytest.mark.parametrize("together", ["gather", "group"])
def test_a_step_is_not_cut_off_because_another_fails(run_steps, together):
    began, failed = asyncio.Event(), asyncio.Event()

    async def slow(step):
        began.set()
        await failed.wait()
        await asyncio.sleep(0.1)

    async def failing(op):
        await began.wait()
        try:
            await op.step_async("bad", lambda step: 1 / 0, effect="transactional")
        finally:
            failed.set()

    async def then_another(op):
        await op.step_async("slow", slow)
        await op.step_async("next", str)

    async def body(op):
        if together == "gather":
            await asyncio.gather(then_another(op), failing(op))
        async with asyncio.TaskGroup() as group:
            group.create_task(then_another(op))
            group.create_task(failing(op))

    assert run_steps(body, "slow", "next") == ["failed", "succeeded", None]


def test_a_step_that_was_not_applied_is_retried_from_a_task_group(once, sent):
    @once.task(key="order:{n}", effect="steps")
    async def order(n):
        async def busy(step):
            if step.attempt == 1:
                raise NotApplied("busy")
            sent.append(n)

        async with asyncio.TaskGroup() as group:
            group.create_task(current_operation().step_async("a", busy))

    order.delay(1)
    drain()
    assert (once.operations.get("order:1").state, sent) == ("succeeded", [1])


def test_one_member_of_a_group_does_not_speak_for_a_body_and_is_named(once):
    @once.task
    async def two_effects():
        raise ExceptionGroup("some", [NotApplied("busy")])

    with pytest.raises(OutcomeUnknown, match="NotApplied: busy"):
        two_effects()


def test_a_step_that_a_timeout_cuts_off_is_unknown(run_steps):
    async def body(op):
        async def hang(step):
            limit.reschedule(0)
            await asyncio.sleep(600)

        async with asyncio.timeout(None) as limit:
            await op.step_async("a", hang)

    assert run_steps(body, "a") == ["outcome_unknown"] * 2


@pytest.mark.parametrize("has_more", [False, True])
def test_a_step_that_outlasts_a_timeout_gives_its_result_and_no_next_begins(
    run_steps, sent, has_more
):
    async def body(op):
        loop, timed_out = asyncio.get_running_loop(), threading.Event()

        def blocking(step):
            loop.call_soon_threadsafe(limit.reschedule, 0)
            loop.call_soon_threadsafe(loop.call_later, 0.05, timed_out.set)
            return timed_out.wait(PATIENCE)

        try:
            async with asyncio.timeout(None) as limit:
                sent.append(await op.step_async("a", blocking))
                if has_more:
                    await op.step_async("b", str)
        except TimeoutError:
            sent.append("timeout")
        await asyncio.sleep(0.01)

    assert run_steps(body, "a", "b") == ["succeeded", "succeeded", None]
    assert sent == ([True, "timeout"] if has_more else [True])


def test_tasks_that_a_body_leaves_end_before_its_attempt(once, sent, monkeypatch):
    async def later(seconds):
        try:
            await asyncio.sleep(seconds)
            sent.append("done")
        finally:
            sent.append("ended")

    @once.task
    async def leave(seconds):
        asyncio.create_task(later(seconds))  # noqa: RUF006

    leave(0.01)
    assert sent == ["done", "ended"]
    monkeypatch.setattr(awaiting, "WAIT_FOR_LEFT_TASKS", 0)
    with pytest.raises(OutcomeUnknown, match=r"later\(\) was still running"):
        leave(600)
    assert sent[2:] == ["ended"]


def test_a_task_with_a_context_of_its_own_outlives_the_job(once, sent):
    @once.task
    async def start():
        sent.append(asyncio.create_task(asyncio.sleep(600), context=contextvars.Context()))

    start()
    assert not sent[0].done()
    sent[0].get_loop().call_soon_threadsafe(sent[0].cancel)


async def stream(step=None):
    yield


async def nothing(*_): ...


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"reconcile": stream}, "reconcile"),
        ({"key": nothing}, "key"),
        ({"on_success": nothing}, "on_success"),
    ],
)
def test_an_option_that_cannot_be_awaited_is_refused(once, options, named):
    with pytest.raises((SetupError, ValueError), match=named):
        once.task(**options)(nothing)


def test_a_step_that_cannot_be_awaited_is_refused_before_its_claim(run_steps):
    async def body(op):
        with pytest.raises(SetupError, match="no `yield`"):
            await op.step_async("a", stream)
        with pytest.raises(SetupError, match=r"await op\.step_async"):
            op.step("a", nothing)
        with pytest.raises(SetupError, match="outside its body's event loop"):
            await asyncio.to_thread(asyncio.run, op.step_async("a", nothing))

    assert run_steps(body, "a") == ["succeeded", None]


def test_a_crash_is_tried_before_each_line_of_a_coroutine(once, sent):
    @once.task(key="mail:{n}", effect="idempotent")
    async def mail(n):
        sent.append(n)
        await asyncio.sleep(0)

    with pytest.raises(AssertionError, match=r"before line \d+ of test_async.py: .* 2 times"):
        assert_crash_safe(mail.s, lambda: len(sent))


def test_async_steps_are_crash_safe(once, module_sandbox):
    module_sandbox.sql("CREATE TABLE credits (n int)")
    charges = set()

    @once.task(key="order:{n}", effect="steps")
    async def order(n):
        async def charge(step):
            charges.add(await echo(step.idempotency_key))

        def credit(step):
            step.session.execute(text("INSERT INTO credits VALUES (1)"))

        op = current_operation()
        async with asyncio.TaskGroup() as group:
            group.create_task(op.step_async("charge", charge, effect="idempotent"))
            group.create_task(op.step_async("credit", credit, effect="transactional"))

    def count():
        return {"charge": len(charges), "credit": len(module_sandbox.sql("SELECT * FROM credits"))}

    states = assert_crash_safe(order.s, count)
    assert set(states.values()) == {"succeeded"}
    assert "before the commit of the step 'credit'" in states
