"""Postgres behind a pooler, under a narrow role, and by every usual spelling of its URL."""

import secrets
from urllib.parse import quote

import psycopg
import pydantic
import pytest
from celery import Celery
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL

from onceproof import Onceproof, SetupError
from onceproof.config.local.postgres import LocalPostgres
from onceproof.config.urls import as_conninfo
from support.infrastructure import folder_for_servers, pgbouncer
from support.programs import needs
from support.promises import APP, check_promises
from support.waiting import eventually

LISTENERS = (
    "SELECT count(*) FROM pg_stat_activity "
    "WHERE datname = current_database() AND query ~ '^(LISTEN|SELECT pg_try_advisory_lock)'"
)


@needs("pgbouncer")
@pytest.mark.parametrize("has_listen_url", [False, True])
def test_the_promises_hold_behind_pgbouncer_in_transaction_mode(sandbox, has_listen_url):
    with pgbouncer(sandbox) as pooled:
        sandbox.env["ONCEPROOF_DATABASE_URL"] = pooled
        if has_listen_url:
            sandbox.env["ONCEPROOF_LISTEN_URL"] = sandbox.database_url
        orders = sandbox.load(APP)
        worker = sandbox.worker(APP, pool="threads", concurrency=2)
        check_promises(sandbox, orders)
        eventually(lambda: sandbox.sql(LISTENERS) == [(int(has_listen_url),)], "the listener")
        assert "ERROR" not in worker.output()
        worker.kill()
        leftovers = (
            "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name' "
            "UNION ALL SELECT name FROM pg_prepared_statements "
            "UNION ALL SELECT pg_listening_channels()"
        )
        with psycopg.connect(pooled, autocommit=True, prepare_threshold=None) as next_client:
            assert [next_client.execute(leftovers).fetchall() for _ in range(3)] == [[]] * 3


def narrow_role(sandbox):
    role = f"role_{secrets.token_hex(4)}"
    name = sandbox.database_url.rpartition("/")[2]
    sandbox.sql(f"""
        CREATE ROLE {role} LOGIN PASSWORD 'hunter2';
        REVOKE ALL ON DATABASE {name} FROM PUBLIC;
        REVOKE ALL ON SCHEMA public FROM PUBLIC;
        GRANT CONNECT ON DATABASE {name} TO {role}
    """)
    place = sandbox.database_url.rpartition("@")[2]
    sandbox.env["ONCEPROOF_DATABASE_URL"] = f"postgresql://{role}:hunter2@{place}"
    return role


def test_a_role_needs_rights_on_one_schema_only(sandbox):
    role = narrow_role(sandbox)
    orders = sandbox.load(APP, migrate=False)
    with pytest.raises(SetupError, match=sandbox.schema) as refusal:
        orders.once.migrate()
    assert "hunter2" not in str(refusal.value)

    sandbox.sql(f"CREATE SCHEMA {{schema}}; GRANT USAGE, CREATE ON SCHEMA {{schema}} TO {role}")
    orders.once.migrate()
    # The one table of the application's own, which a transactional body writes to.
    sandbox.sql(f"""
        CREATE TABLE credits (id integer);
        GRANT USAGE ON SCHEMA public TO {role};
        GRANT INSERT ON credits TO {role}
    """)
    worker = sandbox.worker(APP, pool="threads", concurrency=2)
    check_promises(sandbox, orders)
    assert "ERROR" not in worker.output()


PASSWORD = "p@ss/w?rd %+é"


@pytest.fixture(scope="module")
def server():
    with (
        folder_for_servers() as sockets,
        LocalPostgres(settings={"unix_socket_directories": sockets}) as server,
        psycopg.connect(server.url, autocommit=True, client_encoding="utf8") as admin,
    ):
        admin.execute(f"CREATE ROLE shop LOGIN PASSWORD '{PASSWORD}'")
        admin.execute("CREATE DATABASE shop OWNER shop")
        server.sockets = str(sockets)
        yield server


SPELLINGS = [
    "postgres://{login}@{host}:{port}/shop",
    "postgresql+psycopg://{login}@{host}:{port}/shop",
    "postgresql+psycopg2://{login}@{host}:{port}/shop?sslmode=prefer&application_name=web",
    "postgresql+asyncpg://{login}@{host}:{port}/shop?ssl=prefer&prepared_statement_cache_size=0",
    "postgis://{login}@{host}:{port}/shop?conn_max_age=600",
    "db+postgresql://{login}@{host}:{port}/shop",
    "jdbc:postgresql://{host}:{port}/shop?user=shop&password={password}",
    " postgresql://{login}@{host}:{port}/shop?schema=public&pgbouncer=true\n",
    "postgresql://{login}@{host}:{port}/shop?options=-c+search_path=public",
    "postgresql://{login}@/shop?host={sockets}&port={port}",
    "postgresql://{login}@{quoted_sockets}:{port}/shop",
    "postgresql+pg8000://{login}@/shop?unix_sock={sockets}/.s.PGSQL.{port}",
    "postgresql+psycopg2://{login}@/shop?host={host}:{port}&host={host}:{port}",
    "postgresql://{login}@{host}:{port},{host}:{port}/shop?target_session_attrs=read-write",
    "password='{plain}' host={sockets} port={port} user=shop dbname=shop",
]


def connected_as(url):
    once = Onceproof(Celery(set_as_current=False), database_url=url)
    with once._runtime.database.server.connect() as connection:
        return connection.execute("SELECT current_user, current_database()").fetchone()


def spelt(spelling, server):
    password = quote(PASSWORD, safe="")
    return spelling.format(
        login=f"shop:{password}",
        password=password,
        plain=PASSWORD,
        host="127.0.0.1",
        port=server.port,
        sockets=server.sockets,
        quoted_sockets=quote(server.sockets, safe=""),
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_usual_spelling_reaches_the_database(server, spelling):
    assert connected_as(spelt(spelling, server)) == ("shop", "shop")


def test_a_url_may_be_an_object_that_hides_its_password(server):
    options = {"options": "-c search_path=public"}
    text = spelt(SPELLINGS[0], server)
    for url in (
        URL.create(
            "postgresql+psycopg2", "shop", PASSWORD, "127.0.0.1", server.port, "shop", options
        ),
        pydantic.SecretStr(text),
        pydantic.TypeAdapter(pydantic.PostgresDsn).validate_python(text),
    ):
        assert connected_as(url) == ("shop", "shop")


@pytest.mark.parametrize(
    ("url", "mode"),
    [
        ("postgres://db/shop?ssl=true", "require"),
        ("postgres://db/shop?ssl=verify-full", "verify-full"),
        ("postgres://db/shop?sslmode=verify-full&ssl=true", "verify-full"),
        ("postgres://db/shop?sslmode=verify-ca&ssl=false", "verify-ca"),
        ("postgres://db/shop?ssl=verify-full&sslmode=prefer", "verify-full"),
        ("postgres://db/shop?ssl=true&sslmode=disable", "require"),
        ("jdbc:postgresql://db/shop?ssl=true", "verify-full"),
        ("jdbc:postgresql://db/shop?ssl", "verify-full"),
        ("jdbc:postgresql://db/shop?ssl=true&sslmode=require", "require"),
    ],
)
def test_the_strictest_demand_for_tls_is_kept(url, mode):
    assert conninfo_to_dict(as_conninfo(url))["sslmode"] == mode


def test_a_url_that_asks_for_tls_does_not_undo_the_environments_check(monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    assert as_conninfo("postgres://db/shop?ssl=true").endswith("?sslmode=verify-full")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://shop:hun/ter2@db/shop",
        "postgresql://shop:hun@ter2@db/shop",
        "postgresql://shop:hun%ter2@db/shop",
        "postgresql://shop:hunter2@db/shop?sslmod=require",
        "pasword=hunter2 host=db",
    ],
)
def test_a_url_that_cannot_be_read_is_refused_without_its_password(url):
    with pytest.raises(SetupError, match="cannot be read") as refusal:
        Onceproof(Celery(set_as_current=False), database_url=url)._runtime  # noqa: B018
    assert "ter2" not in str(refusal.value)
