"""Trying again, for the writes that must not be given up."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from ..errors import Unavailable
from .text import describe

T = TypeVar("T")
logger = logging.getLogger("onceproof")

_TRIES_AT_OTHER_ERRORS = 5


def pause(tries: int) -> None:
    time.sleep(min(0.02 * 2 ** min(tries, 10), 1.0))


def persistently(write: Callable[[], T], key: str) -> T:
    """Outlasts any outage of Postgres. `write` must be safe to repeat."""
    tries = other_errors = 0
    while True:
        try:
            return write()
        except Exception as error:
            # A soft time limit can strike here too, and a fault may pass.
            other_errors += not isinstance(error, Unavailable)
            if other_errors >= _TRIES_AT_OTHER_ERRORS:
                raise
            if tries % 60 == 0:
                logger.warning("%r waits for Postgres: %s", key, describe(error))
        try:
            pause(tries)
        except Exception as error:
            logger.debug("%r goes on waiting after %s", key, describe(error))
        tries += 1
