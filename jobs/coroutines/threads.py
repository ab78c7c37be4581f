"""The way back: a coroutine awaits synchronous code of ours, which runs on a thread."""

import asyncio
import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..errors import SetupError
from .awaiting import Host
from .event_loop import EventLoop, running_loop
from .scope import Force, Interrupted, Scope, current_scope, enter

T = TypeVar("T")

_NEED_THE_LOOP = frozenset(
    {"gather", "shield", "create_task", "ensure_future", "create_future", "wrap_future"}
    | {"run_in_executor", "get_running_loop", "get_event_loop"}
)


class StepCancelled(Interrupted, TimeoutError):
    """The body stopped waiting for a step. Under `asyncio.timeout()`, it expects this type."""


async def to_its_end(work: Callable[[], T], on_cancel: Callable[[], object]) -> "asyncio.Future[T]":
    """Returns only when the thread has, however often it is cancelled meanwhile."""
    loop = running_loop()
    assert loop is not None
    outcome = loop.run_in_executor(loop.guard_threads, work)
    while not outcome.done():
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError:
            on_cancel()
    return outcome


async def run_step(name: str, step: Callable[[], T], is_stopping: Callable[[], bool]) -> T:
    """A step that is cut off has an unknown outcome, so it is cut off only when that is meant.

    If the body is ending anyway, the step finishes first. Otherwise what became of the step is
    what the body sees, as on a replay.
    """
    loop, scope, task = running_loop(), current_scope(), asyncio.current_task()
    if not (isinstance(loop, EventLoop) and scope and task):
        raise SetupError(
            f"The step {name!r} is awaited outside its body's event loop. Make the body an "
            "`async def`, in place of asyncio.run(), or call op.step()."
        )

    def is_body_ending() -> bool:
        return bool(scope.reason) or scope.is_unwinding() or is_stopping()

    async with scope.room_for_steps:
        if scope.reason or (task.cancelling() and is_body_ending()):
            raise asyncio.CancelledError
        inner, context = Scope(loop, scope), contextvars.copy_context()
        context.run(enter, inner)
        was_spared = False

        def on_cancel() -> None:
            nonlocal was_spared
            if not (was_spared := was_spared or is_body_ending()):
                inner.stop(StepCancelled(f"the step {name!r} was cancelled"), Force.SOFT)

        try:
            outcome = await to_its_end(partial(context.run, _tidily, step), on_cancel)
        finally:
            inner.end()
    if outcome.exception():
        scope.note_failure()
    if was_spared:
        raise asyncio.CancelledError
    return outcome.result()


def _tidily(step: Callable[[], T]) -> T:
    with Host.around_thread():
        return step()


def where_it_can_run(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An ordinary function may block, so it gets the step's thread, unless it uses the loop."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    if _NEED_THE_LOOP.isdisjoint(names) or "run_until_complete" in names:
        return function

    async def on_the_loop(step: Any) -> Any:
        return function(step)

    return on_the_loop
