"""A rate as it is written, such as `10/s` or `100/5m`."""

import re
from typing import NamedTuple

_MOST = 1_000_000
_LONGEST_PERIOD = 366 * 86_400
_UNITS = {"second": 1, "minute": 60, "hour": 3_600, "day": 86_400}
_SPELLINGS = {
    spelling: seconds
    for unit, seconds in _UNITS.items()
    for spelling in (unit, f"{unit}s", unit[0], unit[:3])
}
_RATE = re.compile(r"\s*([0-9]{1,9})\s*/\s*([0-9]{0,9})\s*([a-z]+)\s*")
DEMAND = f"a count from 1 to {_MOST:,} in a period of up to a year, such as '10/s' or '100/5m'"


class Rate(NamedTuple):
    most: int
    period: float
    owner: str = ""  # the task that gives it, or with a `#` one of its steps

    def __str__(self) -> str:
        unit, size = next((u, s) for u, s in reversed(_UNITS.items()) if self.period % s == 0)
        count = int(self.period // size)
        return f"{self.most}/{count if count > 1 else ''}{unit[0]}"


def parse(text: object) -> Rate | None:
    found = _RATE.fullmatch(text.lower()) if isinstance(text, str) else None
    if found is None or found[3] not in _SPELLINGS:
        return None
    most, period = int(found[1]), int(found[2] or 1) * _SPELLINGS[found[3]]
    return (
        Rate(most, float(period)) if 0 < most <= _MOST and 0 < period <= _LONGEST_PERIOD else None
    )
