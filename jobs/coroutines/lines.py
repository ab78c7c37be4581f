"""Lines of control. A hand-over between a thread and the loop continues the one that waits."""

import asyncio
import threading
from contextvars import ContextVar

# Who was handed a line, and that line. Tasks and threads that inherit this are not that one.
_handed: ContextVar[tuple[object, object]] = ContextVar("onceproof_line", default=(None, None))


def current_line() -> object:
    holder, line = _handed.get()
    here = _here()
    return line if holder is here else here


def continue_line(line: object) -> None:
    _handed.set((_here(), line))


def _here() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()
