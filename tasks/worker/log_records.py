"""Gives every log record `onceproof_key`: the operation that it was written in, or "-"."""

import logging
from functools import cache
from typing import Any

from celery._state import get_current_task

from ...jobs.execution.context import current_key

_NO_KEY = "-"


@cache
def add_key_to_records() -> None:
    # A factory, unlike a filter, reaches every handler however logging is configured later.
    theirs = logging.getLogRecordFactory()

    def with_key(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = theirs(*args, **kwargs)
        record.onceproof_key = current_key() or _key_of_request() or _NO_KEY
        return record

    logging.setLogRecordFactory(with_key)


def _key_of_request() -> str | None:
    """For the lines around the body, such as Celery's own "succeeded" and "raised"."""
    task = get_current_task()
    call = getattr(getattr(task, "request", None), "_onceproof_call", None)
    return getattr(getattr(call, "delivery", None), "key", None)
