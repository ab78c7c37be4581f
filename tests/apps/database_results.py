"""Sends chords, and notes how they end. Its result backend is a table: Celery's or Django's."""

import json
import os

from celery import Celery, chord

from onceproof import NotApplied, Onceproof
from support.ledger import Ledger
from support.waiting import PATIENCE

if IS_DJANGOS := os.environ["CELERY_RESULT_BACKEND"] == "django-db":
    import django
    from django.conf import settings
    from django.core.management import call_command
    from psycopg.conninfo import conninfo_to_dict

    server = conninfo_to_dict(os.environ["ONCEPROOF_DATABASE_URL"])
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": server.pop("dbname")}
    database |= {part.upper(): server[part] for part in ("user", "password", "host", "port")}
    settings.configure(INSTALLED_APPS=["django_celery_results"], DATABASES={"default": database})
    django.setup()

app = Celery("database_results")
once = Onceproof(app)
ledger = Ledger()


@once.task(name="member", key="member:{n}")
def member(n):
    ledger.record(f"member {n}")
    if n < 0:
        raise NotApplied("closed", retry=False)
    return n


@once.task(name="total")
def total(values, name):
    ledger.record(f"total {name}")
    return values


@once.task(name="alarm")
def alarm(task_id):
    ledger.record("alarm")


@app.task(name="plain")
def plain(n):
    return n


def main():
    if IS_DJANGOS:
        call_command("migrate", verbosity=0)
    once.migrate()
    app.backend.get_task_meta("none")  # Celery's makes its tables on first use
    ledger.record("migrated")
    headers = {
        "guarded": [member.s(1), member.s(2), member.s(2)],
        "mixed": [member.s(1), member.s(3), plain.s(4)],
        "failed": [member.s(1), member.s(-1)],
    }
    sent = {
        name: chord(header)(total.s(name).on_error(alarm.s())) for name, header in headers.items()
    }
    endings = {
        name: app.AsyncResult(result.id).get(timeout=PATIENCE, interval=0.05, propagate=False)
        for name, result in sent.items()
    }
    ledger.record("ended", text=json.dumps(endings, default=lambda error: type(error).__name__))


if __name__ == "__main__":
    main()
