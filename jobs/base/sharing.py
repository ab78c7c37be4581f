"""A value that was read back need not take its memory a second time."""

import operator
from typing import Any

_SCALARS = (str, bytes, int)


def sharing(copy: Any, original: Any) -> Any:
    """Equal to `copy`, and made of parts of `original` where the two cannot be told apart."""
    kind = type(copy)
    if copy is original:
        return original
    if kind is list and type(original) in (list, tuple) and len(copy) == len(original):
        items = list(map(sharing, copy, original))
        is_same = type(original) is list and all(map(operator.is_, items, original))
        return original if is_same else items
    if kind is not type(original):
        return copy
    if kind is dict:
        parts = {name: sharing(value, original.get(name)) for name, value in copy.items()}
        is_same = list(parts) == list(original) and all(type(name) is str for name in original)
        is_same = is_same and all(map(operator.is_, parts.values(), original.values()))
        return original if is_same else parts
    if kind is float:
        return original if copy.hex() == original.hex() else copy
    return original if kind in _SCALARS and copy == original else copy
