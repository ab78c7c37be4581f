"""An error's traceback as text that may be stored: free of secrets, and bounded.

Each part is bounded by itself, so no long message or deep stack can push out the failing line.
"""

import sysconfig
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from .redacted_errors import redacted_error
from .redaction import Redactor, known_secrets
from .text import describe, shortened, storable

LONGEST_TRACEBACK = 20_000

_MOST_ERRORS = 6
_MOST_FOLLOWED = 200
_LONGEST_MESSAGE = 800
_LONGEST_LINE = 160
_FRAMES_AT_EACH_END = (15, 6, 3, 1)
_AROUND_THE_BODY = ("onceproof", "celery", "billiard", "asyncio", "contextlib")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CAUSED = "The above exception was the direct cause of the following exception:"
_MEANWHILE = "During handling of the above exception, another exception occurred:"
_IN_GROUP = "The above exception is among those of the next group:"


class _Link(NamedTuple):
    error: BaseException
    shown: BaseException  # its redacted copy, which has lost the numbers of some lines
    leads_on: str  # to the next


def format_traceback(error: BaseException) -> str:
    """As Python prints it, but without the frames above the task's own."""
    try:
        links = list(_chain(error, redacted_error(error), "", set()))
        for frames in _FRAMES_AT_EACH_END:
            text = "\n\n".join(_parts(links, frames))
            if len(text) <= LONGEST_TRACEBACK:
                break
    except Exception:  # its parts resist being read
        return describe(error)
    return storable(text)[-LONGEST_TRACEBACK:]


def _chain(
    error: BaseException, shown: BaseException, leads_on: str, seen: set[int]
) -> Iterator[_Link]:
    """The root cause first."""
    if id(error) in seen or len(seen) >= _MOST_FOLLOWED:
        return
    seen.add(id(error))
    if (cause := error.__cause__) is not None:
        yield from _chain(cause, shown.__cause__ or redacted_error(cause), _CAUSED, seen)
    elif (context := error.__context__) is not None and not error.__suppress_context__:
        yield from _chain(context, shown.__context__ or redacted_error(context), _MEANWHILE, seen)
    if isinstance(error, BaseExceptionGroup):
        copies = getattr(shown, "exceptions", None) or map(redacted_error, error.exceptions)
        for member, copy in zip(error.exceptions, copies, strict=False):
            yield from _chain(member, copy, _IN_GROUP, seen)
    yield _Link(error, shown, leads_on)


def _parts(links: list[_Link], frames: int) -> Iterator[str]:
    half = _MOST_ERRORS // 2
    for place, link in enumerate(links):
        if place < half or place >= len(links) - half:
            yield "\n".join([*_frames(link.error, frames), _message(link.shown)])
            if link.leads_on:
                yield link.leads_on
        elif place == half:
            yield f"[{len(links) - _MOST_ERRORS} more exceptions]"


def _frames(error: BaseException, at_each_end: int) -> Iterator[str]:
    frames = list(traceback.walk_tb(error.__traceback__))
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames]
    frames = frames[next((n for n, it in enumerate(packages) if it not in _AROUND_THE_BODY), 0) :]
    if not frames:
        return
    yield "Traceback (most recent call last):"
    # The application's last line may lie far above the library that raised.
    own = [
        n for n, (it, _) in enumerate(frames) if not it.f_code.co_filename.startswith(_LIBRARIES)
    ]
    redact, left_out = Redactor(known_secrets()).for_prose(), 0
    for place, frame in enumerate(frames):
        if at_each_end <= place < len(frames) - at_each_end and place not in own[-1:]:
            left_out += 1
            continue
        if left_out:
            yield f"  [{left_out} more frames]"
            left_out = 0
        [it] = traceback.StackSummary.extract(iter([frame]), limit=1)
        file, name = it.filename[-_LONGEST_LINE:], it.name[:_LONGEST_LINE]
        yield f'  File "{file}", line {it.lineno}, in {name}'
        if it.line:
            yield f"    {redact(it.line)[:_LONGEST_LINE]}"


def _message(error: BaseException) -> str:
    return shortened("".join(traceback.format_exception_only(error)).rstrip(), _LONGEST_MESSAGE)
