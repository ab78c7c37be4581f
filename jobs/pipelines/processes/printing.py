"""Redacts what a function and its subprocesses print. The text goes on to where it was going."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ...base.redaction import RedactingStream, Redactor
from .descriptors import redacted_descriptors

_NAMES = ("stdout", "stderr")
_lines: ContextVar[dict[str, RedactingStream] | None] = ContextVar("onceproof_lines", default=None)
_lock = threading.Lock()


class _Redacting:
    """Shared by the steps that run at once, each of which has lines of its own."""

    def __init__(self, name: str, redactor: Redactor) -> None:
        self.theirs, self.users = getattr(sys, name), 0
        self._name, self._redactor = name, redactor

    def write(self, text: str) -> int:
        lines = _lines.get()  # a thread that the step started has none
        if ready := lines[self._name].feed(text) if lines else self._redactor(text):
            self.theirs.write(ready)
        return len(text)

    def writelines(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.theirs, name)


@contextmanager
def redacted_printing(redactor: Redactor) -> Iterator[None]:
    # Celery puts its log in place of sys.stdout, so neither of the two sees all.
    with redacted_descriptors(), _redacted_streams(redactor):
        yield


@contextmanager
def _redacted_streams(redactor: Redactor) -> Iterator[None]:
    """By whole lines, since `print` writes a name and its value in separate pieces."""
    lines = {name: RedactingStream(redactor) for name in _NAMES}
    streams = {name: _join(name, redactor) for name in _NAMES if getattr(sys, name) is not None}
    reset = _lines.set(lines)
    try:
        yield
    finally:
        _lines.reset(reset)
        for name, stream in streams.items():
            _leave(name, stream)
        for name, stream in streams.items():
            if rest := lines[name].close():
                stream.theirs.write(rest)


def _join(name: str, redactor: Redactor) -> _Redacting:
    with _lock:
        stream = getattr(sys, name)
        if not isinstance(stream, _Redacting):
            setattr(sys, name, stream := _Redacting(name, redactor))
        stream.users += 1
        return stream


def _leave(name: str, stream: _Redacting) -> None:
    with _lock:
        stream.users -= 1
        if not stream.users and getattr(sys, name) is stream:
            setattr(sys, name, stream.theirs)
