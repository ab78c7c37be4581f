"""Many large values go to and from Postgres a few megabytes at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# A statement's text exists several times over while it travels, here and in the server.
SLICE_BYTES = 4 * 2**20
# A page of rows brings along values up to this size.
SMALL_BYTES = 8 * 2**10


def slices(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """In order. An item that is larger than a slice has one to itself."""
    taken: list[T] = []
    room = SLICE_BYTES
    for item in items:
        size = size_of(item)
        if taken and size > room:
            yield taken
            taken, room = [], SLICE_BYTES
        taken.append(item)
        room -= size
    if taken:
        yield taken
