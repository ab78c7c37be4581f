"""What an entry of django-celery-beat knows beyond Celery's own. Nothing here imports Django."""

from datetime import UTC, datetime, timedelta
from typing import Any

from ...jobs.definitions.timetable import Calendar, Moment, Timetable

_INSTANT = timedelta(microseconds=1)
# An entry that has a start time and no last run is given one of thirty years ago.
_MADE_UP = timedelta(days=29 * 365)


def in_utc(entry: Any, moment: datetime) -> datetime:
    aware: datetime = moment if moment.tzinfo else entry.schedule.maybe_make_aware(moment)
    return aware.astimezone(UTC)


def owed_since(entry: Any, now: datetime) -> datetime | None:
    """Its row owes no slot up to this moment. One that is new, or enabled again, missed none."""
    changed, start = _time(entry, "date_changed"), _time(entry, "start_time")
    if changed is None:
        return None
    last = in_utc(entry, entry.last_run_at)
    if last == changed or changed - last > _MADE_UP:
        return now
    return start and start - _INSTANT


def only_slot(entry: Any, timetable: Timetable, now: datetime) -> datetime | None:
    """That of a one-off entry. It follows from the row, so a beat that comes late agrees."""
    changed, start = _time(entry, "date_changed"), _time(entry, "start_time")
    if changed is None or not entry.model.one_off or isinstance(timetable, Moment):
        return None
    if start and start > changed:
        if isinstance(timetable, Calendar):
            return timetable.after(start - _INSTANT)
        return next(timetable.back_from(start), None)
    if changed - in_utc(entry, entry.last_run_at) > _MADE_UP:  # so it was due at once
        return next(timetable.back_from(changed), None)
    first = timetable.after(changed)
    return first if first and first <= now else next(timetable.back_from(now), None)


def switched_off(scheduler: Any, tasks: list[str]) -> set[str]:
    """The entries of these tasks that are disabled. Not every way to do so clears the last run."""
    if not tasks or not hasattr(scheduler, "Model"):
        return set()
    rows = scheduler.Model.objects.filter(enabled=False, one_off=False, task__in=tasks)
    return set(rows.values_list("name", flat=True))


def _time(entry: Any, column: str) -> datetime | None:
    moment = getattr(getattr(entry, "model", None), column, None)
    return None if moment is None else in_utc(entry, moment)
