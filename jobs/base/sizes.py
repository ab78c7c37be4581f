"""How large a value would be once written out, found without writing it."""

from collections.abc import Iterable, Mapping, Set
from itertools import chain
from typing import Any

from ..errors import InvalidCall

# Serialisers, and whatever shows a value, recurse on a stack of about 1,000 frames.
DEEPEST = 400
# By default, Python turns no longer integer into text, or back.
_MOST_DIGITS = 4_300
_TOO_LONG = 10**_MOST_DIGITS
_SURELY_SHORT_BITS = 64
_TEXT = (str, bytes, bytearray)
_CONTAINERS = (list, tuple, dict, Mapping, Set)


def surely_exceeds(values: Iterable[Any], limit: int, what: str) -> bool:
    """By a low estimate. Refuses values that could be written, and then not be read or shown.

    A part that is referred to many times is visited once in each level, and counted every time.
    """
    size = 0
    level: list[tuple[Iterable[Any], int]] = [(values, 1)]
    for _ in range(DEEPEST):
        inner: dict[int, tuple[Iterable[Any], int]] = {}
        for container, times in level:
            for value in container:
                weight = 1
                if isinstance(value, _TEXT):
                    weight += len(value)
                elif isinstance(value, int):
                    if value.bit_length() > _SURELY_SHORT_BITS:
                        weight += _size_of_large(value, what)
                elif value is not None and isinstance(value, _CONTAINERS):
                    inner[id(value)] = value, times + inner.get(id(value), (None, 0))[1]
                size += times * weight
                if size > limit:
                    return True
        if not inner:
            return False
        level = [(_parts(container), times) for container, times in inner.values()]
    raise InvalidCall(f"More than {DEEPEST} levels are nested in {what}. Pass an id instead.")


def _size_of_large(number: int, what: str) -> int:
    if abs(number) >= _TOO_LONG:
        raise InvalidCall(
            f"An integer in {what} has more than {_MOST_DIGITS} digits, "
            "which Python cannot read back. Pass it as text."
        )
    return number.bit_length() // 8


def _parts(container: Iterable[Any]) -> Iterable[Any]:
    return chain(container, container.values()) if isinstance(container, Mapping) else container
