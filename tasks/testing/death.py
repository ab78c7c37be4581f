"""Ends an attempt as the death of its process would, in a process that lives on."""

import sys
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

from ...jobs.coroutines.host import Host
from ...jobs.coroutines.scope import current_scope
from ...jobs.errors import Unavailable
from ...jobs.execution.context import is_inside
from ..runtime import Runtime

_CHECKPOINTS = {
    "leased": "before the claim",
    "claimed": "before the body",
    "applied": "after the body",
    "uncommitted": "before the commit",
    "recorded": "after the receipt",
    "stored": "after the result was stored",
}
# In a loop, the second pass is the first that has an effect behind it.
_VISITS_TRIED = 2


class Death(BaseException):
    """Unwinds the attempt. Until it is revived, the process cannot reach Onceproof's tables."""


class Point(NamedTuple):
    place: str
    visit: int

    def __str__(self) -> str:
        return self.place if self.visit == 1 else f"{self.place}, the second time"


class Executioner:
    """Notes the points that one operation passes, and kills it at one of them."""

    def __init__(
        self,
        runtime: Runtime,
        key: str,
        fatal: Point | None,
        is_watched: Callable[[CodeType], bool],
    ) -> None:
        self.passed: list[Point] = []
        self.has_struck = False
        self._runtime = runtime
        self._key = key
        self._thread = threading.current_thread()
        self._fatal = fatal
        self._is_watched = is_watched
        self._visits: Counter[str] = Counter()
        self._while_dead = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        around_coroutine, around_thread = Host.around_coroutine, Host.around_thread

        @asynccontextmanager
        async def on_the_loop() -> AsyncIterator[None]:
            async with around_coroutine():
                with self._tracing():
                    yield

        @contextmanager
        def on_a_steps_thread() -> Iterator[None]:
            with around_thread(), self._tracing():
                yield

        with (
            patch.object(self._runtime.guard.attempts, "at_checkpoint", self._at_checkpoint),
            patch.multiple(Host, around_coroutine=on_the_loop, around_thread=on_a_steps_thread),
            self._tracing(),
        ):
            try:
                yield
            finally:
                self.revive()

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        tracer = sys.gettrace()  # a debugger's, or coverage's
        sys.settrace(self._at_call)
        try:
            yield
        finally:
            sys.settrace(tracer)

    def revive(self) -> None:
        self._while_dead.close()

    def _at_checkpoint(self, name: str, key: str) -> None:
        place = _CHECKPOINTS.get(name, name)
        if key == self._key:
            self._reach(place)
        elif key.startswith(f"{self._key}#"):
            self._reach(f"{place} of the step {key.removeprefix(f'{self._key}#')!r}")

    def _at_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        return self._at_line if self._is_watched(frame.f_code) and is_inside(self._key) else None

    def _at_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        if event == "line":
            self._reach(f"before line {frame.f_lineno} of {Path(frame.f_code.co_filename).name}")
        return self._at_line

    def _reach(self, place: str) -> None:
        self._visits[place] += 1
        point = Point(place, self._visits[place])
        if point.visit <= _VISITS_TRIED:
            self.passed.append(point)
        if point == self._fatal:
            self._strike()

    def _strike(self) -> NoReturn:
        self.has_struck = True
        if heartbeats := self._runtime.guard.heartbeats.forget():
            heartbeats.stop()
        self._while_dead.enter_context(
            patch.multiple(self._runtime.database, run=self._die, atomic=self._die)
        )
        raise Death

    def _die(self, *_: object, **__: object) -> NoReturn:
        is_an_attempts = current_scope() is not None
        # A loop may be in mid-pass, and pytest reports a thread that ends with an exception.
        if threading.current_thread() is not self._thread and not is_an_attempts:
            raise Unavailable("This process was made to crash.")
        raise Death
