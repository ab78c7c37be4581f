"""Lets a coroutine see what Celery keeps for the thread that waits for it.

`self.request`, `current_task` and `current_app` belong to a thread, and all jobs share the event
loop's. A process that awaits nothing is left as it is.
"""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from celery import _state
from celery.utils.threads import LocalStack

_stacks: ContextVar[Mapping[int, list[Any]] | None] = ContextVar("onceproof_stacks", default=None)
_app: ContextVar[Any] = ContextVar("onceproof_app", default=None)


def _carried(stack: object) -> list[Any]:
    return (_stacks.get() or {}).get(id(stack), [])


class _Stack(LocalStack):
    """What this thread has pushed lies on top of what was carried over."""

    @property
    def top(self) -> Any:
        own = super().top
        return carried[-1] if own is None and (carried := _carried(self)) else own

    if isinstance(getattr(LocalStack, "stack", None), property):  # not with USE_FAST_LOCALS

        @property
        def stack(self) -> list[Any]:
            return [*_carried(self), *super().stack]


class _CarriedApp:
    """Asked only on a thread that has set no app of its own."""

    def __get__(self, *_: object) -> Any:
        return _app.get()


def carry_over(running: Iterable[Any]) -> None:
    """Into the current context. A pack's member is `running`, but not on Celery's stack."""
    tasks = _state._task_stack
    stacks = [tasks, *(task.request_stack for task in (*tasks.stack, *running))]
    _stacks.set({**(_stacks.get() or {}), **{id(stack): list(stack.stack) for stack in stacks}})
    for stack in stacks:
        if type(stack) is LocalStack:
            stack.__class__ = _Stack
    _app.set(_state._tls.current_app)
    if vars(type(_state._tls)).get("current_app") is None:
        type(_state._tls).current_app = _CarriedApp()
