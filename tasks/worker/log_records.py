"""Gives every log record `onceproof_key`: the operation that it was written in, or "-"."""

import logging
from contextvars import ContextVar
from functools import cache
from typing import Any

from ...jobs.execution.context import current_key

_NO_KEY = "-"
# For the lines around the body, such as Celery's own "succeeded" and "raised".
key_of_request: ContextVar[str | None] = ContextVar("onceproof_key_of_request", default=None)


@cache
def add_key_to_records() -> None:
    # A factory, unlike a filter, reaches every handler however logging is configured later.
    theirs = logging.getLogRecordFactory()

    def with_key(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = theirs(*args, **kwargs)
        record.onceproof_key = current_key() or key_of_request.get() or _NO_KEY
        return record

    logging.setLogRecordFactory(with_key)
