"""Beat's scheduler, whichever the user has chosen, and its queue of times."""

import heapq
from collections.abc import Callable
from typing import Any


def mix_into(scheduler: Any, mixin: type) -> None:
    theirs = type(scheduler)
    scheduler.__class__ = type(theirs.__name__, (mixin, theirs), {})


def retime(scheduler: Any, wait_of: Callable[[Any], float | None]) -> None:
    """`wait_of` gives the seconds until an entry is due, or None to leave it as it is."""
    for index, event in enumerate(scheduler._heap):
        if (wait := wait_of(event.entry)) is not None:
            scheduler._heap[index] = event._replace(time=scheduler._when(event.entry, wait))
    heapq.heapify(scheduler._heap)


def forget_times(scheduler: Any) -> None:
    """The next tick works them out again."""
    scheduler._heap = None
