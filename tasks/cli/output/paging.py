"""Reading a list page by page, and telling how to get the rest."""

from collections.abc import Callable
from typing import TypeVar

from ....jobs.base.escaping import quoted
from ..target import current_target
from . import screen

T = TypeVar("T")


def read_pages(
    read: Callable[[int, str | None], list[T]],
    mark_of: Callable[[T], str],
    limit: int,
    after: str | None,
) -> tuple[list[T], str | None]:
    """Up to `limit` items and, if more follow, the mark to go on from."""
    largest = current_target().runtime.settings.max_page
    found: list[T] = []
    while len(found) <= limit:
        size = min(largest, limit + 1 - len(found))
        page = read(size, mark_of(found[-1]) if found else after)
        found += page
        if len(page) < size:
            return found, None
    return found[:limit], mark_of(found[limit - 1])


def tell_rest(mark: str | None) -> None:
    if mark is not None:
        screen.hint(f"There are more. Raise --limit, or add --after={quoted(mark)}")
