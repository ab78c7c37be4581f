"""The moments at which a periodic job is due. Every process works out the same ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import islice, takewhile
from typing import Protocol

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)
_HOUR = timedelta(hours=1)
# 29 February falls on a given weekday at least once in this many days.
_LONGEST_SEARCH = 41 * 366


class Timetable(Protocol):
    """Slots are in UTC: Python compares two times of one zone by their wall clock."""

    def after(self, moment: datetime) -> datetime | None:
        """The first slot that is later than `moment`."""

    def back_from(self, moment: datetime) -> Iterator[datetime]:
        """The slots up to and including `moment`, latest first."""


def missed(timetable: Timetable, since: datetime, now: datetime, most: int) -> list[datetime]:
    """The latest `most` slots after `since`, oldest first."""
    slots = takewhile(lambda slot: slot > since, timetable.back_from(now))
    return list(islice(slots, most))[::-1]


@dataclass(frozen=True)
class Interval:
    """Counted from the Unix epoch, since each process has a start of its own."""

    every: timedelta

    def after(self, moment: datetime) -> datetime:
        return next(self.back_from(moment)) + self.every

    def back_from(self, moment: datetime) -> Iterator[datetime]:
        for number in range((moment - _EPOCH) // self.every, -1, -1):
            yield _EPOCH + number * self.every


@dataclass(frozen=True)
class Moment:
    at: datetime

    def after(self, moment: datetime) -> datetime | None:
        return self.at if self.at > moment else None

    def back_from(self, moment: datetime) -> Iterator[datetime]:
        if self.at <= moment:
            yield self.at


@dataclass(frozen=True)
class Sun:
    """The whole minute before each sunrise, say.

    The time that a search finds depends a little on where it starts, so each starts on the hour.
    """

    next_event: Callable[[datetime], datetime | None]

    def after(self, moment: datetime) -> datetime | None:
        return next((slot for slot in self._slots(moment, _HOUR) if slot > moment), None)

    def back_from(self, moment: datetime) -> Iterator[datetime]:
        return (slot for slot in self._slots(moment + _HOUR, -_HOUR) if slot <= moment)

    def _slots(self, moment: datetime, step: timedelta) -> Iterator[datetime]:
        first, last = moment.replace(minute=0, second=0, microsecond=0), None
        for number in range(366 * 24):
            hour = first + number * step
            # The searches overlap, so that an event on the hour does not fall between two.
            if (event := self.next_event(hour)) and event < hour + _HOUR + timedelta(seconds=1):
                slot = (event - timedelta(seconds=1)).replace(second=0, microsecond=0)
                if slot != last:
                    yield slot
                last = slot


@dataclass(frozen=True)
class Calendar:
    """Times on a wall clock. As in Celery's crontab, a day must match all three of its fields."""

    minutes: frozenset[int]
    hours: frozenset[int]
    weekdays: frozenset[int]  # Sunday is 0
    days: frozenset[int]
    months: frozenset[int]
    zone: tzinfo

    def after(self, moment: datetime) -> datetime | None:
        slots = (slot for day in self._days(moment, _DAY) for slot in _slots_on(self, day))
        return next((slot for slot in slots if slot > moment), None)

    def back_from(self, moment: datetime) -> Iterator[datetime]:
        for day in self._days(moment, -_DAY):
            yield from (slot for slot in reversed(_slots_on(self, day)) if slot <= moment)

    def meant_for(self, day: date) -> Iterator[datetime]:
        if not self._includes(day):
            return
        # An hourly job follows real time. Any other runs on the first pass of a repeated hour,
        # and a skipped time is read on the clock of before the change: 02:30 becomes 03:30.
        passes = (0, 1) if len(self.hours) == 24 else (0,)
        for hour in self.hours:
            for minute in self.minutes:
                first, *second = (
                    datetime.combine(day, time(hour, minute, fold=fold), self.zone).astimezone(UTC)
                    for fold in passes
                )
                yield first
                yield from (slot for slot in second if slot > first)

    def _includes(self, day: date) -> bool:
        return (
            day.month in self.months
            and day.day in self.days
            and day.isoweekday() % 7 in self.weekdays
        )

    def _days(self, start: datetime, step: timedelta) -> Iterator[date]:
        first = start.astimezone(self.zone).date()
        days = (first + number * step for number in range(_LONGEST_SEARCH))
        return (day for day in days if self._includes(day) or self._includes(day - _DAY))


@lru_cache(maxsize=256)
def _slots_on(calendar: Calendar, day: date) -> tuple[datetime, ...]:
    # Where clocks skip the last hour of a day, its slots land on the next.
    slots = {*calendar.meant_for(day - _DAY), *calendar.meant_for(day)}
    return tuple(sorted(slot for slot in slots if slot.astimezone(calendar.zone).date() == day))
