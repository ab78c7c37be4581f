"""A real Django project: under pytest-django, and with real workers."""

import os
import re
import signal

import pytest
from celery import Celery

from onceproof import Onceproof
from support.sandbox import TESTS
from support.waiting import eventually

PROJECT = "apps.django_shop"


def django_env(sandbox, driver="psycopg", **more):
    return {
        "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
        "DJANGO_DATABASE_URL": sandbox.database_url,
        "DJANGO_DRIVER": driver,
        "ONCEPROOF_DATABASE_URL": None,
        **more,
    }


def run_pytest_django(sandbox, name, env):
    file = TESTS / "apps" / "django_shop" / name
    (sandbox.folder / "pytest.ini").write_text(
        "[pytest]\nfilterwarnings = error::pytest.PytestWarning"
    )
    done = sandbox.run(
        *(
            "python",
            "-m",
            "pytest",
            "-q",
            "-c",
            "pytest.ini",
            "--noconftest",
            "-ppytest_django.plugin",
        ),
        *("-pno:cacheprovider", "--import-mode=importlib", str(file)),
        env={**env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= file.read_text().count("\ndef test_")
    assert not sandbox.sql(
        "SELECT 1 FROM pg_database WHERE datname = 'test_' || current_database()"
    )


@pytest.mark.parametrize(("driver", "use_tz"), [("psycopg", "no"), ("psycopg2", "yes")])
def test_onceproof_lives_in_djangos_test_database_and_joins_its_transactions(
    sandbox, driver, use_tz
):
    run_pytest_django(
        sandbox, "same_database.py", django_env(sandbox, driver, DJANGO_USE_TZ=use_tz)
    )
    assert not sandbox.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", [sandbox.schema])


def test_two_databases_never_commit_apart(sandbox):
    sender(sandbox).migrate()
    env = django_env(sandbox, ONCEPROOF_DATABASE_URL=sandbox.database_url)
    run_pytest_django(sandbox, "other_database.py", env)


CONFIGURED_IN_CODE = """
import os
from celery import Celery
from django.conf import settings
from django.db import connection, transaction
from psycopg.conninfo import conninfo_to_dict
from onceproof import Onceproof

url = os.environ.pop("ONCEPROOF_DATABASE_URL")
by_url = Onceproof(Celery(), database_url=url)
by_url._runtime
given = conninfo_to_dict(url)
given["name"] = given.pop("dbname")
settings.configure(DATABASES={"default": {
    "ENGINE": "django.db.backends.postgresql",
    "OPTIONS": {"assume_role": "pg_database_owner", "server_side_binding": True},
    **{name.upper(): value for name, value in given.items()},
}})
Onceproof(Celery()).migrate()

@by_url.task(key="write:{n}", effect="transactional")
def write(n):
    connection.cursor().execute(f"CREATE TABLE written_{n} ()")
    by_url.enqueue(write.s(n + 1))
    return 1 / n

with transaction.atomic():
    by_url.enqueue(write.s(5))
    transaction.set_rollback(True)
write.apply((0,))
write.apply((7,))
"""


def test_a_url_that_leads_to_djangos_database_shares_its_transactions(sandbox):
    sandbox.sql("CREATE SCHEMA {schema} AUTHORIZATION pg_database_owner")
    done = sandbox.run("python", "-c", CONFIGURED_IN_CODE)
    assert done.returncode == 0, done.stderr
    assert sandbox.sql("SELECT key, state FROM {schema}.operations ORDER BY key") == [
        ("write:0", "failed"),
        ("write:7", "succeeded"),
        ("write:8", "pending"),
    ]
    tables = "SELECT tablename, tableowner FROM pg_tables WHERE tablename ~ '^(written|outbox)'"
    assert dict(sandbox.sql(tables)) == dict.fromkeys(["outbox", "written_7"], "pg_database_owner")


def test_django_is_not_imported_outside_a_django_project(sandbox):
    script = (
        "import sys; from apps.shop import once, app; once.migrate();"
        "once.enqueue(app.signature('any'), key='k'); print('django.conf' in sys.modules)"
    )
    done = sandbox.run("python", "-c", script)  # Kombu itself imports django.utils
    assert done.stdout.strip() == "False", done.stderr


def sender(sandbox):
    app = Celery(broker=sandbox.redis_url, backend=sandbox.redis_url, set_as_current=False)
    return Onceproof(app, database_url=sandbox.database_url, schema=sandbox.schema)


@pytest.fixture(scope="module")
def shop(module_sandbox):
    env = django_env(module_sandbox)
    done = module_sandbox.run("python", "-m", "django", "migrate", "--run-syncdb", env=env)
    assert done.returncode == 0, done.stderr
    module_sandbox.worker(PROJECT, pool="prefork", env=env)
    return sender(module_sandbox)


def enqueue(once, task, key, *args):
    return once.enqueue(once.app.signature(f"{PROJECT}.tasks.{task}", args), key=key)


def cents(sandbox, refund):
    query = "SELECT cents FROM django_shop_credit WHERE refund_id = %s ORDER BY 1"
    return [value for (value,) in sandbox.sql(query, [refund])]


def test_a_shared_task_commits_its_writes_and_its_next_operation(shop, module_sandbox):
    enqueue(shop, "credit", "credit:1", 1, 500)
    assert shop.operations.wait("receipt:1", timeout=60).state == "succeeded"
    assert shop.app.send_task(f"{PROJECT}.tasks.credit", (1, 500)).get(timeout=60) == 500
    assert cents(module_sandbox, 1) == [500]
    assert module_sandbox.ledger.count("receipt:1") == 1


@pytest.mark.parametrize(("refund", "victim"), [(2, "process"), (3, "connection")])
def test_a_body_that_is_cut_off_is_run_again_and_writes_once(shop, module_sandbox, refund, victim):
    ledger = module_sandbox.ledger
    with ledger.hold(f"written:{refund}", first=1) as gate:
        enqueue(shop, "careful_credit", f"careful:{refund}", refund)
        pid = gate.wait_for_arrival()
        if victim == "process":
            os.kill(pid, signal.SIGKILL)
        else:
            assert module_sandbox.sql(
                "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
                "WHERE datname = current_database() AND state = 'idle in transaction' "
                "AND query LIKE 'INSERT INTO \"django_shop_credit%'"
            ) == [(True,)]
    operation = shop.operations.wait(f"careful:{refund}", timeout=60)
    assert (operation.state, operation.attempt) == ("succeeded", 2)
    assert cents(module_sandbox, refund) == [1, 2]
    assert eventually(lambda: ledger.count(f"committed:{refund}"), "the callback") == 1
