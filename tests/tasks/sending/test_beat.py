"""Celery's own scheduler, driven by a clock that the test moves."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from celery import Celery, signals
from celery.beat import Scheduler
from celery.schedules import BaseSchedule, crontab, schedstate, solar

from onceproof import Onceproof, SetupError


class Beat:
    def __init__(self, schedule, start, zone="Europe/Berlin", name="job", guarded=True, **options):
        self.now = datetime.fromisoformat(start).astimezone(UTC)
        self.sent = []
        self.broker_is_down = False
        self.app = app = Celery("clocked", broker="memory://", set_as_current=False)
        app.conf.timezone = zone
        app.now = lambda: self.now.astimezone(app.timezone)
        once = Onceproof(app)
        app.send_task = self._send

        def job(slot=None):
            pass

        (once.task if guarded else app.task)(name="job", shared=False, **options)(job)
        app.conf.beat_schedule = {name: {"task": "job", "schedule": schedule}}
        app.conf.result_expires = None
        self.scheduler = Scheduler(app)
        signals.beat_init.send(sender=Service(app=app, scheduler=self.scheduler))

    def _send(self, name, args, kwargs, task_id=None, headers=None, **_):
        if self.broker_is_down:
            raise ConnectionError("the broker is down")
        self.sent.append(SimpleNamespace(id=task_id, headers=headers, kwargs=kwargs, at=self.now))

    def run(self, **span):
        end = self.now + timedelta(**span)
        while self.now < end:
            self.now += timedelta(seconds=max(self.scheduler.tick(), 0.02))
        return self

    def stay_stopped(self, **span):
        self.now += timedelta(**span)
        return self

    @property
    def slots(self):
        return [message.headers["onceproof_slot"] for message in self.sent]

    @property
    def keys(self):
        return [message.headers["operation_key"] for message in self.sent]


class Service(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.mark.parametrize(
    ("zone", "schedule", "start", "slots"),
    [
        (
            "Europe/Berlin",
            crontab(30, 2),
            "2026-03-28T00:00+01:00",
            ["2026-03-28T02:30:00+01:00", "2026-03-29T03:30:00+02:00", "2026-03-30T02:30:00+02:00"],
        ),
        (
            "Europe/Berlin",
            crontab(30, 2),
            "2026-10-24T00:00+02:00",
            ["2026-10-24T02:30:00+02:00", "2026-10-25T02:30:00+02:00", "2026-10-26T02:30:00+01:00"],
        ),
        (
            "America/Nuuk",
            crontab(30, 23),
            "2026-03-27T12:00-02:00",
            ["2026-03-27T23:30:00-02:00", "2026-03-29T00:30:00-01:00", "2026-03-29T23:30:00-01:00"],
        ),
    ],
    ids=["skipped hour", "repeated hour", "skipped hour before midnight"],
)
def test_daily_job_runs_once_a_day_when_the_clocks_change(zone, schedule, start, slots):
    beat = Beat(schedule, start, zone).run(days=3)
    assert beat.slots == slots
    delays = [m.at - datetime.fromisoformat(s) for m, s in zip(beat.sent, slots, strict=True)]
    assert all(timedelta(0) <= delay < timedelta(seconds=1) for delay in delays)


@pytest.mark.parametrize("schedule", [crontab("*/30"), timedelta(minutes=30)], ids=str)
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Berlin", "2026-03-28"),
        ("Europe/Berlin", "2026-10-24"),
        ("Australia/Lord_Howe", "2026-04-04"),
        ("Australia/Lord_Howe", "2026-10-03"),
    ],
)
def test_frequent_job_keeps_its_pace_when_the_clocks_change(schedule, zone, day):
    beat = Beat(schedule, f"{day}T12:10Z", zone).run(hours=24)
    first = datetime.fromisoformat(f"{day}T12:30Z")
    expected = [first + number * timedelta(minutes=30) for number in range(48)]
    assert [datetime.fromisoformat(slot) for slot in beat.slots] == expected
    assert len(set(beat.keys)) == 48


@pytest.mark.parametrize("schedule", [crontab("*/10"), 600], ids=str)
def test_beats_that_started_at_different_times_send_the_same_messages(schedule):
    one = Beat(schedule, "2026-06-01T08:01:07Z").run(minutes=25)
    other = Beat(schedule, "2026-06-01T08:08:41Z").run(minutes=15)
    assert one.keys == other.keys == ["job@2026-06-01T08:10:00Z", "job@2026-06-01T08:20:00Z"]
    assert [m.id for m in one.sent] == [m.id for m in other.sent]
    assert one.sent[0].id != one.sent[1].id


@pytest.mark.parametrize(("options", "hours"), [({}, [8]), ({"catch_up": 3}, [6, 7, 8])])
def test_catch_up_after_a_long_stop_is_bounded(options, hours, caplog):
    beat = Beat(crontab(0), "2026-06-01T08:10Z", **options).run(minutes=1)
    beat.stay_stopped(days=365).run(minutes=10)
    assert beat.keys == [f"job@2027-06-01T0{hour}:00:00Z" for hour in hours]
    assert "skips its slots after 2026-06-01T08:10:00" in caplog.text


def test_slot_past_celerys_starting_deadline_is_not_sent():
    beat = Beat(crontab(0), "2026-06-01T08:10Z")
    beat.app.conf.beat_cron_starting_deadline = 60
    beat.stay_stopped(hours=3).run(hours=1)
    assert beat.keys == ["job@2026-06-01T12:00:00Z"]


def test_slot_is_sent_once_the_broker_is_back():
    beat = Beat(crontab(0), "2026-06-01T08:59Z")
    beat.broker_is_down = True
    beat.run(minutes=2).broker_is_down = False
    assert beat.run(minutes=1).keys == ["job@2026-06-01T09:00:00Z"]


def test_rare_day_must_match_every_field():
    leap_monday = crontab(0, 0, day_of_week="mon", day_of_month=29, month_of_year=2)
    beat = Beat(leap_monday, "2026-01-01T00:00Z", "UTC").run(hours=1)
    assert beat.stay_stopped(days=20 * 365).run(hours=1).keys == ["job@2044-02-29T00:00:00Z"]


def test_declared_key_is_left_to_the_task_and_gets_the_local_slot():
    beat = Beat(crontab(0, 0), "2026-06-01T21:00Z", key="day:{slot:%F}").run(hours=2)
    [message] = beat.sent
    assert "operation_key" not in message.headers
    assert message.kwargs["slot"].isoformat() == "2026-06-02T00:00:00+02:00"


@pytest.mark.parametrize("name", ["x" * 300, "two\nlines"], ids=["long", "control character"])
def test_any_entry_name_makes_a_valid_key(name):
    [key] = Beat(3600, "2026-06-01T08:59Z", name=name).run(minutes=2).keys
    assert key.startswith("beat:")
    assert key.endswith("@2026-06-01T09:00:00Z")


def test_plain_task_keeps_celerys_timing_and_gets_no_slot():
    [message] = Beat(3600, "2026-06-01T08:20Z", guarded=False).run(minutes=70).sent
    assert message.at.minute == 20
    assert "onceproof_slot" not in (message.headers or {})


@pytest.mark.parametrize("catch_up", [1, 24])
def test_schedule_with_rules_of_its_own_still_says_when(catch_up):
    class Afternoons(crontab):
        def is_due(self, last_run_at):
            return super().is_due(last_run_at) if self.now().hour >= 12 else schedstate(False, 60)

    beat = Beat(Afternoons(0), "2026-06-01T09:30Z", "UTC", catch_up=catch_up).run(hours=4)
    assert beat.keys == ["job@2026-06-01T12:00:00Z", "job@2026-06-01T13:00:00Z"]


def test_two_beats_send_the_same_message_for_each_sunrise():
    one, other = (
        Beat(solar("sunrise", 52.52, 13.4), start, "UTC").run(days=2)
        for start in ("2026-06-01T08:01:07Z", "2026-06-01T23:48:41Z")
    )
    assert [key[:18] for key in one.keys] == ["job@2026-06-02T02:", "job@2026-06-03T02:"]
    assert [m.id for m in one.sent] == [m.id for m in other.sent]
    delays = [m.at - datetime.fromisoformat(s) for m, s in zip(one.sent, one.slots, strict=True)]
    assert all(timedelta(0) < delay < timedelta(seconds=62) for delay in delays)


def test_sunrises_are_caught_up_across_a_polar_night():
    beat = Beat(solar("sunrise", 69.65, 18.96), "2026-11-20T00:00Z", "UTC", catch_up=60)
    days = [slot[:7] for slot in beat.stay_stopped(days=62).run(minutes=10).slots]
    assert set(days) == {"2026-11", "2027-01"}
    assert len(set(beat.keys)) == len(days)


def test_schedule_without_slots_is_sent_as_usual_with_one_warning(caplog):
    class Minutely(BaseSchedule):
        def is_due(self, last_run_at):
            return schedstate(self.now() - last_run_at > timedelta(seconds=59), 60)

    assert len(Beat(Minutely(), "2026-06-01T09:30Z").run(seconds=150).sent) == 2
    assert caplog.text.count("has no slots") == 1


@pytest.mark.parametrize("catch_up", [0, True, "all", None])
def test_catch_up_must_be_a_count(catch_up):
    with pytest.raises(SetupError, match="catch_up must be a whole number"):
        Beat(60, "2026-06-01T09:30Z", catch_up=catch_up)
