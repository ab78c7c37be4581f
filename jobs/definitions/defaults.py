"""A default as one word in a call's digests, so that the call keeps it through a deploy."""

import datetime as dt
import enum
import json
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import quote, unquote
from uuid import UUID

from ..base.masking import is_secret_name, masked
from .fingerprint import SCALARS

LONGEST = 200  # characters of JSON, in the row of every call that leaves the parameter out

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "Decimal": Decimal,
    "UUID": UUID,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
}


def written(name: str, default: Any) -> str:
    """Empty for one that is secret, long or no plain data."""
    value = default.value if isinstance(default, enum.Enum) else default
    with suppress(TypeError, ValueError, RecursionError):
        text = json.dumps(_tagged(value), separators=(",", ":"))
        if len(text) <= LONGEST and not is_secret_name(name) and masked(value) == value:
            return quote(text, safe="[],")
    return ""


def read(word: str, like: Any) -> Any:
    """`like` is the default that the parameter has now."""
    value = _untagged(json.loads(unquote(word)))
    if isinstance(like, enum.Enum):
        with suppress(ValueError):
            return type(like)(value)
    return value


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind in _COLLECTIONS.values():
        items = [_tagged(item) for item in (value.items() if kind is dict else value)]
        return [kind.__name__, *(sorted(items, key=repr) if kind in (set, frozenset) else items)]
    if kind in (Decimal, UUID, dt.date, dt.time, dt.datetime):
        return [kind.__name__, str(value)]
    if kind is dt.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    raise TypeError(kind)


def _untagged(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    tag, *parts = data
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(_untagged, parts))
    return dt.timedelta(*parts) if tag == "timedelta" else _FROM_TEXT[tag](*parts)
