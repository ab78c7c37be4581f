"""Runs the work that a function has handed back undone, so that its return proves something."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_DONE = frozenset({type(None), str, int, float, bool, dict, list})


def finished(value: Any) -> Any:
    """An awaitable is awaited, and a generator becomes a list. Anything else stays as it is."""
    while type(value) not in _DONE:
        if inspect.isawaitable(value):
            value = _run(_awaited(value))
        elif inspect.isasyncgen(value):
            value = _run(_listed(value))
        elif inspect.isgenerator(value):
            value = list(value)
        else:
            break
    return value


def _run(coroutine: Any) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a direct call from a coroutine, whose loop cannot be entered twice
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, _run, coroutine).result()
    # With a factory, it leaves alone any loop that the application has set for this thread.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


async def _listed(generator: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in generator]
