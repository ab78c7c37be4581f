"""Ticks django-celery-beat's scheduler through some histories, and prints what each one sent."""

import json
from datetime import UTC, datetime, timedelta

import django
from celery import Celery
from django.conf import settings
from django.core.management import call_command

from onceproof import Onceproof
from onceproof.tasks.sending.beat import adopt

settings.configure(
    INSTALLED_APPS=["django_celery_beat"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    USE_TZ=True,
    TIME_ZONE="UTC",
)
django.setup()
call_command("migrate", verbosity=0)

from django_celery_beat import models  # noqa: E402
from django_celery_beat.schedulers import DatabaseScheduler  # noqa: E402

app = Celery("database_beat", broker="memory://")
app.conf.result_expires = None
once = Onceproof(app)
sent = []
NOW, DAY = datetime.now(UTC), timedelta(days=1)
rows = models.PeriodicTask.objects


@once.task(name="bill", catch_up=24)
def bill():
    pass


def send_task(name, args, kwargs, task_id=None, headers=None, **_):
    sent.append([headers.get("operation_key"), task_id])


app.send_task = send_task


def add(changed=NOW, **columns):
    if not {"clocked", "crontab", "solar"} & set(columns):
        columns["interval"] = models.IntervalSchedule.objects.create(every=1, period="days")
    rows.create(name="entry", task="bill", **columns)
    rows.update(date_changed=changed)


def beat():
    scheduler = DatabaseScheduler(app)
    adopt(scheduler)
    return scheduler


def tick(*beats):
    for scheduler in beats:
        scheduler.should_sync = lambda: False  # as between two writes of its last runs
        for _ in range(3):
            scheduler.tick()
            if sent and rows.get().one_off:
                break
        scheduler._dirty.clear()


def new_with_start_time():
    add(start_time=NOW)
    tick(beat())


def new_with_start_time_long_past():
    add(start_time=NOW - 9 * DAY)
    tick(beat())


def new_crontab_with_start_time():
    add(start_time=NOW, crontab=models.CrontabSchedule.objects.create(minute="0"))
    tick(beat())


def enabled_again_in_bulk():
    add(changed=NOW - 9 * DAY, total_run_count=5)
    tick(beat())


def toggled_off_and_on():
    add(last_run_at=NOW - 9 * DAY, total_run_count=5)
    rows.update(enabled=False)
    scheduler = beat()
    tick(scheduler)
    rows.update(enabled=True)
    models.PeriodicTasks.update_changed()
    tick(scheduler)


def stopped():
    add(last_run_at=NOW - 3 * DAY, total_run_count=5)
    tick(beat())


def paused_by_a_later_start_time():
    add(last_run_at=NOW - 9 * DAY, start_time=NOW - 2 * DAY, total_run_count=5)
    tick(beat())


def clocked():
    at = models.ClockedSchedule.objects.create(clocked_time=datetime(2025, 3, 1, 9, 30, tzinfo=UTC))
    add(clocked=at, one_off=True)
    tick(beat(), beat())


def solar():
    dawn = models.SolarSchedule.objects.create(event="sunrise", latitude=52.5, longitude=13.4)
    add(solar=dawn, changed=NOW - 9 * DAY)
    tick(beat(), beat())


def one_off_found_late():
    add(changed=datetime(2025, 3, 1, 9, 30, tzinfo=UTC), one_off=True)
    tick(beat(), beat())


def one_off_with_start_time():
    start = datetime(2025, 3, 5, 9, 30, tzinfo=UTC)
    add(changed=start - 4 * DAY, start_time=start, one_off=True)
    tick(beat(), beat())


def one_off_past_its_start_time():
    """A beat that was prompt has sent it under the slot of that day."""
    changed = datetime(2025, 3, 5, 9, 30, tzinfo=UTC)
    add(changed=changed, start_time=changed - DAY, one_off=True)
    tick(beat(), beat())


results = {}
for history in (
    *(new_with_start_time, new_with_start_time_long_past, new_crontab_with_start_time),
    *(enabled_again_in_bulk, toggled_off_and_on, stopped, paused_by_a_later_start_time),
    *(clocked, solar, one_off_found_late, one_off_with_start_time, one_off_past_its_start_time),
):
    history()
    results[history.__name__] = sent.copy()
    sent.clear()
    rows.all().delete()
print(json.dumps(results))
