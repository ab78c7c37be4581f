"""The way back: a coroutine awaits a synchronous step, which runs on a thread."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import SetupError
from .event_loop import running_loop
from .host import Host
from .lines import continue_line, current_line
from .scope import Force, Interrupted, Scope, current_scope, enter

T = TypeVar("T")

_NEED_THE_LOOP = frozenset({"gather", "shield", "create_task", "ensure_future", "get_running_loop"})


class StepCancelled(Interrupted, TimeoutError):
    """The body stopped waiting for a step. Under `asyncio.timeout()`, it expects this type."""


async def off_the_loop(name: str, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `step(name, ...)`, and returns or raises what that does, only when it has.

    A step that is cut off has an unknown outcome, so if the body is ending anyway, the step
    finishes first. If the body goes on, it sees what became of the step, as a replay would.
    """
    loop, scope, task = running_loop(), current_scope(), asyncio.current_task()
    if not (loop and scope and task):
        raise SetupError(
            f"The step {name!r} is awaited outside its body's event loop. Make the body an "
            "`async def`, in place of asyncio.run(), or call op.step()."
        )
    if task.cancelling():
        await asyncio.sleep(0)  # one that was put off strikes here, before the step begins
    async with scope.room_for_steps:
        if scope.reason is not None or (task.cancelling() and scope.is_unwinding()):
            raise asyncio.CancelledError
        call = _Call(lambda: step(name, *args, **kwargs), Scope(loop, scope))
        thread = loop.run_in_executor(loop.step_threads, contextvars.copy_context().run, call.run)
        was_cancelled = is_spared = False
        while not thread.done():
            try:
                await asyncio.wait([thread])
            except asyncio.CancelledError:
                was_cancelled, is_spared = True, is_spared or scope.is_unwinding()
                if not is_spared:
                    call.scope.stop(StepCancelled(f"the step {name!r} was cancelled"), Force.SOFT)
    if is_spared and call.error is None:
        raise asyncio.CancelledError
    if was_cancelled and not isinstance(call.error, StepCancelled):
        loop.call_soon(_cancel_again, task)
    if call.error is not None:
        scope.note_failure()
        raise call.error
    value: T = call.value
    return value


class _Call:
    """It keeps its own error: a future would replace a `TimeoutError`, and hang on some others."""

    def __init__(self, step: Callable[[], Any], scope: Scope) -> None:
        self.scope = scope
        self.value: Any = None
        self.error: BaseException | None = None
        self._step = step
        self._line = current_line()

    def run(self) -> None:
        enter(self.scope)
        continue_line(self._line)
        try:
            with Host.around_thread():
                self.value = self._step()
        except BaseException as error:
            self.error = error
        finally:
            self.scope.end()


def _cancel_again(task: "asyncio.Task[Any]") -> None:
    """At its next wait, unless it has left the `asyncio.timeout()` that asked."""
    if task.cancelling() and not task.done():
        task.uncancel()
        task.cancel()


def where_it_can_run(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An ordinary function may block, so it gets the step's thread.

    But one such as `lambda step: asyncio.gather(...)` can only be called on the loop.
    """
    names = set(getattr(getattr(function, "__code__", None), "co_names", ()))
    known = getattr(function, "__globals__", {})
    needs_the_loop = any(
        "asyncio" in names or known.get(name) is getattr(asyncio, name)
        for name in names & _NEED_THE_LOOP
    )
    if not needs_the_loop or "run_until_complete" in names:
        return function

    async def on_the_loop(step: Any) -> Any:
        return function(step)

    return on_the_loop
