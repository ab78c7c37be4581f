"""Awaits from synchronous code. When that returns or raises, nothing of the work is running."""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any

from ..errors import SetupError
from . import event_loop
from .host import Host, Limit
from .lines import continue_line, current_line
from .scope import Force, Interrupted, Scope, current_scope, enter

WAIT_FOR_LEFT_TASKS = 5.0
# A request that is under way usually ends within this, and then its outcome is known.
WAIT_BEFORE_CANCEL = 3.0
ASK_EVERY = 1.0
_WAIT_FOR_CLEANUP = 1.0  # after a hard stop
WAIT_BEFORE_EXIT = 3.0
_LOOK_EVERY = 0.25
_CANCELLED = "it was cancelled"


# Gets a transaction ready for the loop, or refuses it.
before_awaiting: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "onceproof_before_awaiting", default=None
)


def wait(
    awaitable: Awaitable[Any],
    work_in: Callable[[Any], Iterable[Any]],
    is_cancelled: Callable[[], bool] | None,
) -> Any:
    """`work_in` finds what a result still holds undone. Its tasks do not count as left behind."""
    try:
        if refusal := event_loop.why_not_here(getattr(awaitable, "__qualname__", "Its result")):
            raise SetupError(refusal)
        if prepare := before_awaiting.get():
            prepare()
    except BaseException:
        _discard(awaitable)
        raise
    if asyncio.isfuture(awaitable) and not (awaitable.done() or awaitable.get_loop().is_running()):
        # An ordinary function has called `asyncio.gather`, which took its thread's idle loop.
        return awaitable.get_loop().run_until_complete(awaitable)
    parent = current_scope()
    limits = [] if parent else list(Host.limits())  # inside a scope, that one's are in force
    run = _Run(awaitable, work_in, Scope(event_loop.loop_to_wait_for(), parent))
    return _Waiter(run, limits, is_cancelled).wait()


class _Run:
    """The loop's side."""

    def __init__(
        self, awaitable: Awaitable[Any], work_in: Callable[[Any], Iterable[Any]], scope: Scope
    ) -> None:
        self.scope = scope
        self.value: Any = None
        self.error: BaseException | None = None
        self.is_over = False
        self.bell = threading.Lock()  # an Event can be left locked by a signal's exception
        self.bell.acquire()
        self._awaitable = awaitable
        self._work_in = work_in
        self._line = current_line()
        self._context = contextvars.copy_context()
        for carry_over in Host.carry_over:
            self._context.run(carry_over)
        self._context.run(enter, scope)
        self._supervisor: asyncio.Task[None] | None = None
        self._hard_since: float | None = None

    def begin(self) -> None:
        if self._supervisor is None:
            self._supervisor = self.scope.loop.create_task(
                self._supervise(), context=contextvars.Context()
            )

    async def _supervise(self) -> None:
        scope = self.scope
        try:
            if scope.reason:
                self.error = scope.reason
            else:
                await self._run_main()
                await self._settle()
        except BaseException as error:
            self.error = error
        finally:
            _discard(self._awaitable)
            scope.end()
            self.is_over = True
            self.bell.release()

    async def _run_main(self) -> None:
        scope = self.scope
        main = scope.main = scope.loop.create_task(self._main(), context=self._context)
        while not main.done():
            await self._watch({main})
        scope.main, scope.is_ending = None, True
        was_cancelled = main.cancelled() or isinstance(self.error, asyncio.CancelledError)
        if was_cancelled or (scope.reason and self._is_broken_off):
            # asyncio's own error would cancel a caller that is a coroutine itself.
            cause, self.error = self.error, scope.reason or Interrupted(_CANCELLED)
            if cause and self.error.__traceback__ is None:  # shows where it was waiting
                self.error.__traceback__ = cause.__traceback__

    async def _main(self) -> None:
        with suppress(asyncio.CancelledError):  # by now the work has its outcome
            async with nullcontext() if self.scope.parent else Host.around_coroutine():
                await self._work()

    async def _work(self) -> None:
        continue_line(self._line)
        try:
            self.value = await self._awaitable
            while inspect.isawaitable(self.value):
                self.value = await self.value
            await asyncio.gather(*filter(asyncio.isfuture, self._work_in(self.value)))
        except BaseException as error:
            self.error = error

    async def _settle(self) -> None:
        """Ends what it has left running. Work that was cut short is no success."""
        scope = self.scope
        if self.error is None:
            self.error = await self._let_left_tasks_finish()
        cancelled: set[asyncio.Task[Any]] = set()
        while scope.tasks or scope.threads:
            for task in scope.tasks - cancelled:
                if not task.cancelling():
                    task.cancel()
            cancelled |= scope.tasks
            if scope.tasks:
                await self._watch(scope.tasks.copy())
            else:
                await asyncio.sleep(0.005)

    async def _let_left_tasks_finish(self) -> BaseException | None:
        scope = self.scope
        deadline = time.monotonic() + WAIT_FOR_LEFT_TASKS
        left: set[asyncio.Task[Any]] = set()
        while running := {task for task in scope.tasks if not task.cancelling()}:
            if scope.reason:
                return scope.reason
            if time.monotonic() >= deadline:
                return SetupError(
                    f"It returned while {_name(running.pop())} was still running, which was "
                    f"cancelled after {WAIT_FOR_LEFT_TASKS:g} s. Await or cancel each task that "
                    "you start. Start one that should outlive the job with "
                    "asyncio.create_task(..., context=contextvars.Context())."
                )
            left |= running
            await asyncio.wait(running, timeout=_LOOK_EVERY, return_when=asyncio.FIRST_COMPLETED)
        for task in left:
            if task.done() and not task.cancelled() and (cause := task.exception()):
                # Not its own error, which would speak for the whole body.
                error = SetupError(
                    f"It returned while {_name(task)} was still running, which then raised "
                    f"{type(cause).__name__}. Await each task that you start."
                )
                error.__cause__ = cause
                return error
        return None

    async def _watch(self, tasks: "set[asyncio.Task[Any]]") -> None:
        if self.scope.force is Force.HARD:
            self._hard_since = self._hard_since or time.monotonic()
            for task in self.scope.tasks if self._is_broken_off else ():
                self.scope.break_off(task)
        await asyncio.wait(tasks, timeout=_LOOK_EVERY)

    @property
    def _is_broken_off(self) -> bool:
        since = self._hard_since
        return since is not None and time.monotonic() - since >= _WAIT_FOR_CLEANUP


class _Waiter:
    """The worker's side. Under prefork, a signal's exception can strike it at any line."""

    def __init__(
        self, run: _Run, limits: list[Limit], is_cancelled: Callable[[], bool] | None
    ) -> None:
        self._run = run
        self._limits = limits
        self._is_cancelled = is_cancelled
        self._ask_at = time.monotonic() + ASK_EVERY
        self._told_to_end_at: float | None = None

    def wait(self) -> Any:
        run, scope = self._run, self._run.scope
        struck: BaseException | None = None
        while not run.is_over:
            try:
                if isinstance(struck, Exception):  # a soft time limit
                    scope.stop(struck, Force.SOFT)
                elif struck is not None:  # the process is to end
                    self._told_to_end_at = self._told_to_end_at or time.monotonic()
                    scope.stop(struck, Force.HARD)
                scope.loop.call_soon_threadsafe(run.begin)
                while not run.is_over:
                    run.bell.acquire(timeout=self._enforce())
            except BaseException as error:
                struck = error if isinstance(struck, Exception | None) else struck
        if struck is not None and not isinstance(struck, Exception):
            raise struck
        if run.error is not None:
            raise run.error
        return run.value

    def _enforce(self) -> float:
        """Returns the seconds until there may be more to do."""
        now = time.monotonic()
        for limit in self._limits:
            if limit.deadline <= now:
                self._run.scope.stop(limit.error, limit.force)
        if self._told_to_end_at and now - self._told_to_end_at >= WAIT_BEFORE_EXIT:
            Host.when_stuck()
        if self._is_cancelled and now >= self._ask_at and self._run.scope.reason is None:
            self._ask_at = now + ASK_EVERY
            if self._is_cancelled():
                self._is_cancelled = None
                deadline = now + WAIT_BEFORE_CANCEL
                self._limits.append(Limit(deadline, Interrupted(_CANCELLED), Force.GENTLE))
        coming = [limit.deadline - now for limit in self._limits if limit.deadline > now]
        return min([ASK_EVERY, *coming])


def _discard(awaitable: object) -> None:
    """One that never began would be warned of."""
    if inspect.iscoroutine(awaitable) and inspect.getcoroutinestate(awaitable) == "CORO_CREATED":
        awaitable.close()


def _name(task: "asyncio.Task[Any]") -> str:
    return f"{getattr(task.get_coro(), '__qualname__', task.get_name())}()"
