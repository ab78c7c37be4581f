"""What the reading calls share: waiting for a condition, and the size of a page."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..errors import InvalidCall, Unavailable

T = TypeVar("T")


def wait_for(look: Callable[[], T | None], timeout: float | None, still: str) -> T:
    """Looks until there is something. An outage that begins during the wait is waited out."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidCall(f"The timeout must be 0 or more seconds, or None; not {timeout!r}.")
    started = time.monotonic()
    found = look()
    while found is None:
        waited = time.monotonic() - started
        left = math.inf if timeout is None else timeout - waited
        if left <= 0:
            raise TimeoutError(f"{still} after {timeout:g} s. Nothing was changed.")
        time.sleep(min(max(waited / 10, 0.005), 0.25, left))
        with suppress(Unavailable):
            found = look()
    return found


def page_size(limit: object, largest: int) -> int:
    if type(limit) is not int or not 1 <= limit <= largest:
        raise InvalidCall(f"`limit` must be a whole number from 1 to {largest}, not {limit!r}.")
    return limit
