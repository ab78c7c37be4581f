"""All that one body, step or `reconcile` has set going on the event loop."""

import asyncio
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from enum import IntEnum
from typing import Any

from ..errors import OnceproofError

MOST_STEPS_AT_ONCE = 100  # each has a thread


class Interrupted(OnceproofError):
    """A coroutine was stopped before its end, so its attempt is lost."""


class Force(IntEnum):
    NONE = 0
    GENTLE = 1  # it is cancelled, but steps that have begun may finish
    SOFT = 2  # those are cancelled too
    HARD = 3  # and so is their cleaning up


class Scope:
    """Any thread may stop it. Its tasks are touched only on its loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, parent: "Scope | None") -> None:
        self.loop = loop
        self.parent = parent
        self.main: asyncio.Task[Any] | None = None
        self.tasks: set[asyncio.Task[Any]] = set()
        self.threads: set[Future[Any]] = set()
        self.room_for_steps = asyncio.Semaphore(MOST_STEPS_AT_ONCE)
        self.force = Force.NONE
        self.reason: BaseException | None = None
        self.is_ending = False
        self.has_ended = False
        self.children: set[Scope] = set()
        self._cancelled_by_failure: list[asyncio.Task[Any]] | None = []
        if parent:
            parent.children.add(self)
            if parent.reason and parent.force >= Force.SOFT:
                self.stop(parent.reason, parent.force)

    def adopt(self, task: "asyncio.Task[Any]") -> None:
        self.tasks.add(task)
        task.add_done_callback(self._on_done)

    def adopt_thread(self, work: "Future[Any]") -> None:
        self.threads.add(work)
        work.add_done_callback(self.threads.discard)

    def stop(self, reason: BaseException, force: Force) -> None:
        if force <= self.force:
            return
        self.reason, self.force = reason, force
        self.loop.call_soon_threadsafe(self._cancel)
        if force >= Force.SOFT:
            for child in self.children.copy():
                child.stop(reason, force)

    def note_failure(self) -> None:
        """A task group answers one by cancelling the rest, before the loop's next turn."""
        if self._cancelled_by_failure is not None:
            self._cancelled_by_failure = None
            self.loop.call_soon(self._note_cancelled)

    def is_unwinding(self) -> bool:
        """Whether a cancellation now is only the wake of the body's end, or of a failure."""
        if self.is_ending or self.reason is not None:
            return True
        cancelled = self._cancelled_by_failure
        return any(
            task.cancelling() and not task.done()
            for task in (self.tasks if cancelled is None else cancelled)
        )

    def end(self) -> None:
        self.has_ended = True
        if self.parent:
            self.parent.children.discard(self)

    def break_off(self, task: "asyncio.Task[Any]") -> None:
        """For one that swallows every cancellation."""
        with suppress(Exception):
            task.get_coro().close()
        task.cancel()

    def _cancel(self) -> None:
        if self.main:
            self.main.cancel()

    def _note_cancelled(self) -> None:
        self._cancelled_by_failure = [task for task in self.tasks if task.cancelling()]

    def _on_done(self, task: "asyncio.Task[Any]") -> None:
        self.tasks.discard(task)
        # Not `exception()`, after which asyncio would no longer log an error that nobody saw.
        if task.get_stack(limit=1):
            self.note_failure()


_scope: ContextVar[Scope | None] = ContextVar("onceproof_scope", default=None)
enter = _scope.set


def current_scope(context: Any = None) -> Scope | None:
    """A kept client's callbacks still run in the context of the job that opened it."""
    scope: Scope | None = _scope.get() if context is None else context.get(_scope)
    return None if scope is None or scope.has_ended else scope


def has_other_tasks() -> bool:
    """Whether a task that the running body has started is still at work."""
    scope = current_scope()
    while scope and scope.main is None:  # that of a thread which the body awaits
        scope = scope.parent
    others = scope.tasks.copy() - {scope.main} if scope else set()
    return any(not (task.done() or task.cancelling()) for task in others)
