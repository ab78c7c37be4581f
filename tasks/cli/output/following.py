"""For commands that keep watching."""

import time
from collections.abc import Callable
from typing import TypeVar

from ....jobs.errors import Unavailable
from . import screen

T = TypeVar("T")

PAUSE = 0.2
_PAUSE_IN_OUTAGE = 1.0


def through_outages(read: Callable[[], T]) -> T:
    """Says so once, and keeps trying."""
    has_said = False
    while True:
        try:
            return read()
        except Unavailable as outage:
            if not has_said:
                screen.hint(f"{outage} Still trying.")
            has_said = True
        time.sleep(_PAUSE_IN_OUTAGE)
