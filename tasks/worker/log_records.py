"""Gives every log record `onceproof_key`: the operation that it was written in, or "-".

Those that were written in an operation, all of our own, and those in which Celery repeats a
message also lose their secrets.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from ...jobs.base.masking import masked_result
from ...jobs.base.redacted_errors import redacted_error
from ...jobs.base.redaction import MASK, known_secrets, redact
from ...jobs.execution.context import current_key

_NO_KEY = "-"
_CONSUMER, _POOL = "celery.worker.consumer.consumer", "celery.pool"
_ALWAYS_REDACTED = frozenset({"onceproof", _CONSUMER, _POOL, "kombu.pidbox"})
# What the pool is given begins with the task's name and id. The rest is the message, as a repr.
_NAME_AND_ID = re.compile(r"\(('[^']*', ){2}")
_instead: ContextVar[str | None] = ContextVar("onceproof_instead", default=None)
# For the lines around the body, such as Celery's own "succeeded" and "raised".
key_of_request: ContextVar[str | None] = ContextVar("onceproof_key_of_request", default=None)
secrets_of_request: ContextVar[Callable[[], Iterable[str]]] = ContextVar(
    "onceproof_secrets_of_request", default=tuple
)


@cache
def add_key_to_records() -> None:
    # A factory, unlike a filter, reaches every handler however logging is configured later.
    theirs = logging.getLogRecordFactory()

    def with_key(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = theirs(*args, **kwargs)
        key = current_key() or key_of_request.get()
        record.onceproof_key = key or _NO_KEY
        if key or record.name in _ALWAYS_REDACTED:
            _redact(record)
        return record

    logging.setLogRecordFactory(with_key)


@contextmanager
def consumer_saying(text: str) -> Iterator[None]:
    """In place of its dump of a message, in which no secret can be told from the rest."""
    reset = _instead.set(text)
    try:
        yield
    finally:
        _instead.reset(reset)


def _redact(record: logging.LogRecord) -> None:
    """A record without secrets stays as it is, for handlers that read its parts."""
    if record.exc_info and (error := record.exc_info[1]):
        error = redacted_error(error)
        if error is not record.exc_info[1]:
            record.exc_info = type(error), error, error.__traceback__
    if record.name == "celery.app.trace" and isinstance(told := record.args, dict):
        # Celery also attaches this very dict to the record. Its errors have been redacted.
        if isinstance(told.get("return_value"), str):
            told["return_value"] = masked_result(told["return_value"], secrets_of_request.get()())
        return
    if record.name == _CONSUMER and (instead := _instead.get()):
        record.msg, record.args = instead, ()
    elif record.name == _POOL and str(record.msg).startswith("TaskPool: Apply"):
        record.args = tuple(map(_without_message, record.args or ()))
    with suppress(Exception):  # logging reports a message that cannot be formatted
        text = record.getMessage()
        clean = redact(text, known_secrets() if record.levelno >= logging.WARNING else ())
        if clean != text:
            record.msg, record.args = clean, ()


def _without_message(part: object) -> object:
    """Also for a plain task, whose message may hold guarded followers."""
    if not isinstance(part, str) or part == "{}":
        return part
    start = _NAME_AND_ID.match(part)
    return f"{start[0]}{MASK})" if start else MASK
