"""The process's event loop. It has its own thread, and tells each scope what that has started."""

import asyncio
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from ...config.per_process import PerProcess
from .scope import Scope, current_scope

logger = logging.getLogger("onceproof")

# asyncio's own number is for one program, and here all jobs of a pool share them.
_MOST_THREADS = 64


class EventLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._executor: Executor = ThreadPoolExecutor(_MOST_THREADS, "onceproof-async")
        # Each attempt bounds its own steps. A shared bound would let one job starve the others.
        self.step_threads = ThreadPoolExecutor(sys.maxsize, "onceproof-step")
        # For a synchronous call that this loop makes, and so cannot serve: an eager `.delay()`.
        self.spare = PerProcess(EventLoop)
        self.pid = os.getpid()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            with self._starting:
                if self._thread is None:
                    thread = threading.Thread(
                        target=self._serve, name="onceproof-event-loop", daemon=True
                    )
                    self._thread = thread
                    thread.start()

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task = super().create_task(coro, **options)
        if (scope := current_scope(options.get("context"))) and scope.loop is self:
            scope.adopt(task)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        executor, scope = executor or self._executor, current_scope()
        return super().run_in_executor(_Owned(executor, scope) if scope else executor, func, *args)

    def set_default_executor(self, executor: Any) -> None:
        super().set_default_executor(executor)
        self._executor = executor

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        """A suspension leaves every branch of a workflow, and is an error of none."""
        if not getattr(context.get("exception"), "is_routine", False):
            super().default_exception_handler(context)

    def _serve(self) -> None:
        asyncio.set_event_loop(self)
        while True:
            try:
                self.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:  # its task has it as its own too
                logger.debug("The event loop goes on after %r.", error)


class _Owned(Executor):
    """A thread cannot be cancelled, so its scope has to wait for it."""

    def __init__(self, executor: Executor, scope: Scope) -> None:
        self._executor = executor
        self._scope = scope

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        work = self._executor.submit(fn, *args, **kwargs)
        self._scope.adopt_thread(work)
        return work


_loops = PerProcess(EventLoop)


def running_loop() -> EventLoop | None:
    """Ours, if this is its thread."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    return loop if isinstance(loop, EventLoop) else None


def loop_to_wait_for() -> EventLoop:
    scope = current_scope()
    if blocked := running_loop():
        loop = blocked.spare.get()
    elif scope and isinstance(scope.loop, EventLoop) and scope.loop.pid == os.getpid():
        loop = scope.loop
    else:
        loop = _loops.get()
    loop.start()
    return loop


def why_not_here(what: str) -> str | None:
    """Greenlets share one thread, and asyncio would take each of them for its loop."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        library = "gevent"
    elif eventlet and eventlet.is_monkey_patched("thread"):
        library = "eventlet"
    else:
        return None
    return (
        f"{what} is async, which cannot run under {library}. Route it to a worker with the "
        "prefork, threads or solo pool, or write it as an ordinary function."
    )
