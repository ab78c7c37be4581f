"""One way to write each value whose equals print differently."""

import datetime as dt
import enum
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

_LONGEST_INTEGER = 400  # digits: more than any float has
_SOME_DAY = dt.date(2000, 1, 2)
# It begins after the year, because a search is quick only for a pattern that begins with a literal.
_AFTER_THE_YEAR = (
    r"-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6}0*)?(?!\.?\d)(?:Z|[+-]\d\d:\d\d(?::\d\d)?)?"
)
_TIMESTAMP = re.compile(rf"\d{{4}}{_AFTER_THE_YEAR}", re.ASCII)
may_hold_a_timestamp = re.compile(_AFTER_THE_YEAR, re.ASCII).search
_WAYS_TO_WRITE_A_MOMENT: tuple[Callable[[dt.datetime], str], ...] = (
    lambda moment: str(in_utc(moment)),
    str,
    dt.datetime.isoformat,
    lambda moment: in_utc(moment).isoformat(),
    lambda moment: in_utc(moment).isoformat().replace("+00:00", "Z"),
    lambda moment: _as_in_javascript(in_utc(moment)),
)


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


def with_timestamps_respelled(key: str) -> list[str]:
    """The key in each usual way to write its moments. The first is the same for all of them."""

    def respell(write: Callable[[dt.datetime], str], found: re.Match[str]) -> str:
        try:
            return write(dt.datetime.fromisoformat(found[0]))
        except ValueError:  # it only looks like one
            return found[0]

    return [_TIMESTAMP.sub(partial(respell, write), key) for write in _WAYS_TO_WRITE_A_MOMENT]


def _as_in_javascript(moment: dt.datetime) -> str:
    exact = "microseconds" if moment.microsecond % 1000 else "milliseconds"
    return moment.isoformat(timespec=exact).replace("+00:00", "Z")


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
