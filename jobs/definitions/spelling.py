"""One way to write each value whose equals print differently."""

import datetime as dt
import enum
from contextlib import suppress
from decimal import Decimal
from typing import Any

_LONGEST_INTEGER = 400  # digits: more than any float has
_SOME_DAY = dt.date(2000, 1, 2)


def plain(value: Any) -> Any:
    """An enum becomes its value, and a number the simplest one that is equal to it."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Decimal):
        return _simplest(value)
    return value


def in_utc(value: Any) -> Any:
    """Anything but a moment with an offset stays as it is."""
    with suppress(OverflowError):  # within a day of the calendar's ends
        if isinstance(value, dt.datetime) and value.utcoffset() is not None:
            return value.astimezone(dt.UTC)
        if isinstance(value, dt.time) and value.utcoffset() is not None:
            moment = dt.datetime.combine(_SOME_DAY, value).astimezone(dt.UTC)
            # As in Python, times do not wrap around midnight.
            return moment.timetz() if moment.date() == _SOME_DAY else moment
    return value


def _simplest(number: Decimal) -> Any:
    if number.is_nan():
        return number
    if number.is_zero():
        return 0
    if number.is_finite() and number.adjusted() < _LONGEST_INTEGER and number == int(number):
        return int(number)
    if float(number) == number:
        return float(number)
    # `normalize` would round to the context's precision.
    sign, digits, exponent = number.as_tuple()
    kept = bytes(digits).rstrip(b"\0")
    return Decimal((sign, tuple(kept), int(exponent) + len(digits) - len(kept)))
