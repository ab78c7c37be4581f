"""Databases that are read-only for a while, short of connections, or set up in their own way."""

import secrets
from contextlib import nullcontext
from datetime import date

import psycopg
import pytest
from celery import Celery
from sqlalchemy import func, select, text

from onceproof import Onceproof, SetupError, Unavailable, current_operation
from onceproof.config.local.ports import free_port
from onceproof.jobs.admin.doctor import reach
from onceproof.models.postgres.statement import Statement
from onceproof.tasks.worker.refusals import check_servers
from support.infrastructure import pgbouncer
from support.programs import needs
from support.promises import APP

LEVEL = "SELECT current_setting('transaction_isolation')"


def alter_database(sandbox, change):
    with psycopg.connect(sandbox.postgres_server.url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {sandbox.database_url.rpartition('/')[2]} {change}")


def asking(once):
    """A transactional task that returns the answer to a query."""

    @once.task(effect="transactional", name="ask", shared=False)
    def ask(query):
        return current_operation().session.scalar(text(query))

    return ask


def test_a_transactional_job_waits_out_a_spell_of_read_only_sessions(sandbox):
    orders = sandbox.load(APP)
    sandbox.sql("CREATE TABLE credits (id integer)")
    orders.once._runtime.close()
    database = orders.once._runtime.database
    alter_database(sandbox, "SET default_transaction_read_only = on")
    with pytest.raises(Unavailable, match="read-only"):
        database.engine.connect()
    alter_database(sandbox, "RESET default_transaction_read_only")
    orders.charge(0)
    alter_database(sandbox, "SET default_transaction_read_only = on")
    orders.credit(1)  # on the connection that it had
    alter_database(sandbox, "RESET default_transaction_read_only")
    orders.credit(2)
    assert sandbox.sql("SELECT id FROM credits ORDER BY id") == [(1,), (2,)]


def test_a_kept_connection_that_turns_read_only_is_dropped_and_fails_no_job(sandbox):
    orders = sandbox.load(APP)
    sandbox.sql("CREATE TABLE credits (id integer)")
    with orders.once._runtime.database.engine.begin() as kept:
        kept.exec_driver_sql("SET default_transaction_read_only = on")
    orders.credit.apply((1,))
    assert orders.once.operations.get("credit:1").state in ("pending", "succeeded")
    orders.credit(2)
    assert sandbox.sql("SELECT id FROM credits WHERE id = 2") == [(2,)]


def test_one_connection_is_enough_for_claims_and_bodies(sandbox):
    role = f"role_{secrets.token_hex(4)}"
    sandbox.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'x' CONNECTION LIMIT 1")
    alter_database(sandbox, f"OWNER TO {role}")
    place = sandbox.database_url.rpartition("@")[2]
    sandbox.env.update(
        ONCEPROOF_DATABASE_URL=f"postgresql://{role}:x@{place}", ONCEPROOF_LEASE_TTL="600"
    )
    once = sandbox.load(APP).once
    once._runtime.guard.heartbeats.get().stop()  # its bookkeeping would take turns with the test
    ask, database = asking(once), once._runtime.database
    planner = "SELECT current_setting('enable_seqscan')"
    for _ in range(8):  # more than psycopg needs to start preparing
        assert ask(planner) == "on"
        assert database.run(Statement(planner)) == [("off",)]
    assert sandbox.sql("SELECT count(*) FROM {schema}.operations WHERE state = 'succeeded'") == [
        (8,)
    ]


@pytest.mark.parametrize("is_pooled", [False, pytest.param(True, marks=needs("pgbouncer"))])
@pytest.mark.parametrize("level", ["serializable", "repeatable read"])
def test_a_body_has_the_applications_isolation_and_our_statements_have_ours(
    sandbox, level, is_pooled
):
    alter_database(sandbox, f"SET default_transaction_isolation = '{level}'")
    with pgbouncer(sandbox) if is_pooled else nullcontext(sandbox.database_url) as url:
        sandbox.env["ONCEPROOF_DATABASE_URL"] = url
        once = sandbox.load(APP).once
        ask, database = asking(once), once._runtime.database
        for _ in range(2):
            assert ask(LEVEL) == level
            assert database.run(Statement(LEVEL)) == [("read committed",)]
            query = select(func.current_setting("transaction_isolation"))
            assert database.query(query) == [("read committed",)]
        once._runtime.close()


@pytest.mark.parametrize("is_pooled", [False, pytest.param(True, marks=needs("pgbouncer"))])
def test_another_date_style_works_and_keeps_its_order_of_day_and_month(sandbox, is_pooled):
    alter_database(sandbox, "SET DateStyle = 'SQL, DMY'")
    with pgbouncer(sandbox) if is_pooled else nullcontext(sandbox.database_url) as url:
        sandbox.env["ONCEPROOF_DATABASE_URL"] = url
        orders = sandbox.load(APP)
        made = orders.once.enqueue(orders.charge.s(1))
        assert [each.created_at for each in orders.once.operations.list()] == [made.created_at]
        assert asking(orders.once)("SELECT '01/02/2030'::date") == date(2030, 2, 1)
        orders.once._runtime.close()


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_cannot_hold_all_text_is_refused_by_name(sandbox, encoding):
    name = f"narrow_{sandbox.schema}"
    sandbox.sql(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    url = f"{sandbox.database_url.rpartition('/')[0]}/{name}"
    once = Onceproof(Celery(broker=sandbox.redis_url, set_as_current=False), database_url=url)
    runtime = once._runtime
    with pytest.raises(SetupError, match=encoding):
        once.migrate()
    with pytest.raises(SetupError, match=encoding):
        check_servers(once.app, runtime.settings, runtime.database.server)
    assert encoding in reach(runtime.database, str)[0].message


def test_the_eventlet_pool_is_refused_by_name(sandbox):
    # By its path, so that Celery does not first import eventlet itself.
    env = {"CELERY_CUSTOM_WORKER_POOL": "celery.concurrency.eventlet:TaskPool"}
    worker = sandbox.worker(APP, pool="custom", env=env, wait=False)
    assert worker.wait_exit() != 0
    assert "does not yield to eventlet" in worker.output()


def test_a_worker_starts_while_postgres_and_the_lease_store_are_down(sandbox):
    down = {
        "ONCEPROOF_DATABASE_URL": f"postgresql://shop@127.0.0.1:{free_port()}/shop",
        "ONCEPROOF_LEASE_URL": f"redis://127.0.0.1:{free_port()}/0",
    }
    assert sandbox.worker(APP, env=down).running
