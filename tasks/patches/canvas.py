"""Hooks into the sending of Celery's chains, groups and chords, which offer none."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from celery import canvas
from celery.utils.functional import _regen, arity_greater

_header: ContextVar[Any] = ContextVar("onceproof_header", default=None)


@cache
def around_sending(hook: Callable[..., Any]) -> None:
    """`hook` gets Celery's `apply_async`, then the canvas and the call's arguments."""
    for kind in (canvas._chain, canvas.group, canvas._chord):
        kind.apply_async = _hooked(kind.apply_async, hook)
    canvas._chord.run = _hooked(canvas._chord.run, _noting_the_header)


def header_being_sent() -> Any:
    """For a backend's `apply_chord`, which gets only the header's results."""
    return _header.get()


def _noting_the_header(theirs: Any, chord: Any, /, header: Any, *args: Any, **options: Any) -> Any:
    reset = _header.set(header)
    try:
        return theirs(chord, header, *args, **options)
    finally:
        _header.reset(reset)


def _hooked(theirs: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def method(self: Any, /, *args: Any, **options: Any) -> Any:
        return hook(theirs, self, *args, **options)

    return method


def is_lazy(members: Any) -> bool:
    """Whether they come from a generator."""
    return isinstance(members, _regen)


def pause_between_members(signature: Any) -> float:
    """How long a group's or a header's generator takes for its second member, if it is fresh."""
    members = signature.tasks
    if isinstance(members, canvas.group):
        members = members.tasks
    if not is_lazy(members) or vars(members).get("_regen__consumed") != []:
        return 0.0
    times: list[float] = []

    def noted(member: Any) -> Any:
        if len(times) < 2:
            times.append(time.monotonic())
        return member

    members.map(noted)
    bool(members)  # takes one, and looks ahead to the next
    return times[1] - times[0] if len(times) == 2 else 0.0


def is_called_in_place(backend: Any, errback: Any, task: Any) -> bool:
    """Whether Celery would call this errback with the request, the error and the traceback."""
    header = getattr(task, "__header__", None)
    if header is None or isinstance(header, partial):
        return False
    if counts := getattr(backend, "_errback_arity_greater", None):
        return bool(counts(errback, 1))
    if not errback.immutable:
        try:
            header(None, None, None, *errback.args, **errback.kwargs)
        except TypeError:  # an older Celery would call it all the same, and so lose it
            return False
    return bool(arity_greater(header, 1))


def bind(signature: Any, app: Any) -> None:
    """Otherwise it is sent by whichever app is the current one in this thread."""
    if signature._app is not app:
        signature._app, signature._type = app, None
        for cached in ("app", "type", "AsyncResult", "_apply_async"):
            vars(signature).pop(cached, None)
