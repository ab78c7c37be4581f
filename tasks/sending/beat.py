"""Makes `celery beat` send a guarded task once for each slot, under a key that names the slot."""

import hashlib
import logging
import uuid
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

from celery import schedules
from celery.beat import ScheduleEntry, Scheduler

from ...jobs.definitions.keys import LONGEST_KEY
from ...jobs.definitions.timetable import Calendar, Interval, Moment, Sun, Timetable, missed
from ..messages.envelope import KEY_HEADER, SLOT_HEADER
from ..patches.scheduler import forget_times, mix_into, retime
from ..task import OnceTask, definition_of
from . import beat_rows
from .beat_rows import in_utc

logger = logging.getLogger("onceproof")

SLOT_PARAMETER = "slot"
_RETRY_AFTER = timedelta(seconds=5)
# Beats of different versions must agree on a slot's id and key, so neither can ever change.
_ID_NAMESPACE = uuid.UUID("6f1c5a0e-3b7d-4c59-9a42-0d8e7b2f41c6")
_LONGEST_NAME = LONGEST_KEY - len("@2000-01-01T00:00:00.000000Z")


def adopt(scheduler: Any) -> None:
    """Keeps the user's choice of scheduler, which holds the entries and their last runs."""
    if not isinstance(scheduler, Slotted):
        mix_into(scheduler, Slotted)


class _Unsent(NamedTuple):
    since: datetime
    retry_at: datetime


class Slotted(Scheduler):
    # It is mixed into a scheduler that exists already, so it has no `__init__`.

    @cached_property
    def _unsent(self) -> dict[str, _Unsent]:
        return {}

    @cached_property
    def _warned_about(self) -> set[str]:
        return set()

    @cached_property
    def _declined_until(self) -> dict[str, datetime]:
        return {}

    @cached_property
    def _seen_switched_off(self) -> set[str]:
        return set()

    def is_due(self, entry: Any) -> Any:
        timetable = self._timetable(entry)
        if timetable is None:
            return super().is_due(entry)
        now = _now(entry)
        if _has_rules_of_its_own(entry):
            state = super().is_due(entry)
            if not state[0]:
                # A slot that it declines is not missed. An interval sends each up to a period late.
                lag = timetable.every if isinstance(timetable, Interval) else timedelta(0)
                self._declined_until[entry.name] = now - lag
            return state
        unsent = self._unsent.get(entry.name)
        if unsent and now < unsent.retry_at:
            return schedules.schedstate(False, (unsent.retry_at - now).total_seconds())
        since = self._since(entry, now)
        coming = timetable.after(max(since, now))
        wait = (coming - now).total_seconds() if coming else self.max_interval
        return schedules.schedstate(bool(missed(timetable, since, now, 1)), wait)

    def populate_heap(self, *args: Any, **kwargs: Any) -> None:
        # Celery asks the entries themselves here, and not `is_due`.
        super().populate_heap(*args, **kwargs)
        retime(self, self._wait_for_slot)
        catching_up = [
            name
            for name, task in self.app.tasks.items()
            if isinstance(task, OnceTask) and definition_of(task).catch_up > 1
        ]
        self._seen_switched_off.update(beat_rows.switched_off(self, catching_up))

    def _wait_for_slot(self, entry: Any) -> float | None:
        if not self._timetable(entry) or _has_rules_of_its_own(entry):
            return None
        is_due, wait = self.is_due(entry)
        return 0.0 if is_due else float(wait)

    def apply_async(
        self, entry: Any, producer: Any = None, advance: bool = True, **kwargs: Any
    ) -> Any:
        timetable = self._timetable(entry)
        if timetable is None:
            return super().apply_async(entry, producer, advance, **kwargs)
        task, now = self.app.tasks[entry.task], _now(entry)
        since = self._since(entry, now)
        if only := beat_rows.only_slot(entry, timetable, now):
            slots = [only]
        else:
            slots = _slots_to_send(entry.name, timetable, since, now, definition_of(task).catch_up)
        self._seen_switched_off.discard(entry.name)
        self._declined_until.pop(entry.name, None)
        if advance:
            self.reserve(entry)
        result = None
        for slot in slots:
            try:
                # Beat's producer would wait for a frozen broker, with the task-sent event.
                result = super().apply_async(
                    _for_slot(entry, task, slot),
                    None if task.durable else producer,
                    False,
                    **kwargs,
                )
            except Exception:
                self._unsent[entry.name] = _Unsent(since, _now(entry) + _RETRY_AFTER)
                forget_times(self)
                raise
            since = slot
        self._unsent.pop(entry.name, None)
        return result

    def _since(self, entry: Any, now: datetime) -> datetime:
        """The slots up to this moment are dealt with."""
        if entry.name in self._seen_switched_off:
            return now
        if unsent := self._unsent.get(entry.name):
            since = unsent.since
        else:
            last = in_utc(entry, entry.last_run_at or now)
            declined = self._declined_until.get(entry.name, last)
            since = max(last, declined, beat_rows.owed_since(entry, now) or last)
        deadline = self.app.conf.beat_cron_starting_deadline
        if deadline is not None and isinstance(entry.schedule, schedules.crontab):
            return max(since, now - timedelta(seconds=deadline, microseconds=1))
        return since

    def _timetable(self, entry: Any) -> Timetable | None:
        if not isinstance(self.app.tasks.get(entry.task), OnceTask):
            return None
        timetable = _timetable_of(entry.schedule)
        if timetable is None and entry.name not in self._warned_about:
            self._warned_about.add(entry.name)
            logger.warning(
                "The beat entry %r has a schedule of an unknown class, so it has no slots and "
                "two beats would both run it. Run one beat, or give %s a key that tells its runs "
                "apart.",
                entry.name,
                entry.task,
            )
        return timetable


def _timetable_of(schedule: Any) -> Timetable | None:
    if isinstance(schedule, schedules.crontab):
        return Calendar(
            minutes=frozenset(schedule.minute),
            hours=frozenset(schedule.hour),
            weekdays=frozenset(schedule.day_of_week),
            days=frozenset(schedule.day_of_month),
            months=frozenset(schedule.month_of_year),
            zone=schedule.tz,
        )
    if isinstance(schedule, schedules.schedule) and schedule.seconds > 0:
        return Interval(schedule.run_every)
    if isinstance(schedule, schedules.solar):
        return Sun(partial(_solar_event, schedule))
    if isinstance(at := getattr(schedule, "clocked_time", None), datetime):
        return Moment(at.astimezone(UTC))
    return None


def _solar_event(schedule: Any, start: datetime) -> datetime | None:
    """None during a polar day or night."""
    ephem, options = schedule.ephem, {"use_center": True} if schedule.use_center else {}
    search = getattr(schedule.cal, schedule.method)
    try:
        found = search(ephem.Sun(), start=start.replace(tzinfo=None), **options)
    except ephem.CircumpolarError:
        return None
    event: datetime = found.datetime()
    return event.replace(tzinfo=UTC)


def _has_rules_of_its_own(entry: Any) -> bool:
    """Such as a start date or a switch in a database. Then it says when, and only gets a slot."""
    usual = (schedules.crontab.is_due, schedules.schedule.is_due)
    return (
        type(entry).is_due is not ScheduleEntry.is_due or type(entry.schedule).is_due not in usual
    )


def _slots_to_send(
    name: str, timetable: Timetable, since: datetime, now: datetime, most: int
) -> list[datetime]:
    slots = missed(timetable, since, now, most + 1)
    if len(slots) > most:
        logger.warning(
            "The beat entry %r skips its slots after %s and before %s. "
            "To run more of them after a stop, raise the task's catch_up.",
            name,
            since.isoformat(timespec="seconds"),
            slots[1].isoformat(timespec="seconds"),
        )
    return slots[-most:] or list(islice(timetable.back_from(now), 1))


def _for_slot(entry: Any, task: OnceTask, slot: datetime) -> Any:
    """A copy of the entry that every beat makes alike, down to the id of its message."""
    local = slot.astimezone(entry.schedule.tz).isoformat()
    key = _key(entry.name, slot)
    headers = {**(entry.options.get("headers") or {}), SLOT_HEADER: local}
    if not definition_of(task).has_key:
        headers.setdefault(KEY_HEADER, key)
    sent = object.__new__(type(entry))  # `copy` would go through the entry's own pickling
    vars(sent).update(vars(entry))
    sent.options = {
        "task_id": str(uuid.uuid5(_ID_NAMESPACE, f"{task.name} {key}")),
        **entry.options,
        "headers": headers,
    }
    if definition_of(task).leaves_open(SLOT_PARAMETER, entry.args or (), entry.kwargs or {}):
        sent.kwargs = {**(entry.kwargs or {}), SLOT_PARAMETER: datetime.fromisoformat(local)}
    return sent


def _key(name: str, slot: datetime) -> str:
    # An entry that was given no name is called by its whole signature.
    if len(name) > _LONGEST_NAME or not name.isprintable():
        name = "beat:" + hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:32]
    return f"{name}@{slot.replace(tzinfo=None).isoformat()}Z"


def _now(entry: Any) -> datetime:
    return in_utc(entry, entry.schedule.now())
