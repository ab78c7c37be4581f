"""Numbers, lengths of time and lists, as messages to an operator spell them."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

# Spells a moment, as the terminal or the page does.
When = Callable[[datetime], str]

_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"))
_MOST_LISTED = 5


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(seconds: float) -> str:
    for length, unit in _UNITS:
        if seconds >= 2 * length:
            return f"{int(seconds // length):,} {unit}"
    return f"{max(0, int(seconds))} s"


def duration(seconds: float) -> str:
    """Finer than `span`, for how long work took."""
    if seconds < 1:
        return f"{max(0.0, seconds) * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else span(seconds)


def in_utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def either(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
