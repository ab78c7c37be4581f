"""What the layers above add to each hand-over between a thread and the loop."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple

from .scope import Force


class Limit(NamedTuple):
    deadline: float  # by time.monotonic()
    error: BaseException
    force: Force


class Host:
    # On the thread that is about to wait, in the context that the coroutine will have.
    carry_over: ClassVar[set[Callable[[], None]]] = set()
    limits: Callable[[], Sequence[Limit]] = tuple
    # The process was told to end, and the work does not stop.
    when_stuck: Callable[[], None] = lambda: None
    # Around the outermost coroutine, and around the work of a step's thread.
    around_coroutine: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
    around_thread: Callable[[], AbstractContextManager[None]] = nullcontext
