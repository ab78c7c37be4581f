"""A Django project on a database that is hard to connect to. Each scene is run as a program."""

import logging
import os
import sys

import psycopg
from celery import Celery
from django.conf import settings
from django.db import connection
from django.db.backends.postgresql.base import DatabaseWrapper
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import func, select

from onceproof import Onceproof
from onceproof.models.postgres.statement import Statement

given = conninfo_to_dict(os.environ.pop("ONCEPROOF_DATABASE_URL"))
name, user = given.pop("dbname"), given["user"]
admin = psycopg.connect(os.environ["ADMIN_URL"], autocommit=True)


def start(**options):
    default = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "OPTIONS": options}
    settings.configure(DATABASES={"default": default | {k.upper(): v for k, v in given.items()}})
    once = Onceproof(Celery(), lease_ttl=600)
    once.migrate()

    @once.task(effect="transactional")
    def ask(query):
        with connection.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchone()[0]

    return once, ask


def rotating_password():
    token, usual = [given["password"]], DatabaseWrapper.get_connection_params
    DatabaseWrapper.get_connection_params = lambda self: {**usual(self), "password": token[-1]}
    once, ask = start()
    token.append("second")
    admin.execute(f"ALTER ROLE {user} PASSWORD 'second'")
    once._runtime.close()
    print(ask("SELECT 'ran'"))


def assumed_role():
    once, _ = start(assume_role="pg_database_owner")
    database = once._runtime.database
    for _ in range(3):  # each of the pooler's connections
        print(*database.run(Statement("SELECT current_user::text"))[0])
        print(*database.query(select(func.current_user()))[0])


def own_isolation():
    _, ask = start(isolation_level=psycopg.IsolationLevel.SERIALIZABLE)
    print(ask("SHOW transaction_isolation"))


def read_only_spell():
    class EndTheSpell(logging.Handler):
        def emit(self, record):
            admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")

    _, ask = start()
    admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    logging.getLogger("onceproof").addHandler(EndTheSpell(logging.WARNING))
    print(ask("SHOW transaction_read_only"))


def one_connection():
    admin.execute(f"ALTER ROLE {user} CONNECTION LIMIT 1")
    once, ask = start()
    print(ask("SELECT 'ran'"))
    print(ask.apply(("SELECT 1 / 0",)).state, *(op.state for op in once.operations.list()))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
