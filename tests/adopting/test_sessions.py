"""`session=` in every form that applications have."""

import asyncio
import secrets
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta

import psycopg
import psycopg2
import psycopg2.extras
import pytest
from psycopg.rows import dict_row
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from onceproof import KeyConflict, SetupError
from onceproof.config.local.postgres import LocalPostgres
from support.sandbox import Sandbox


def engine_for(url, driver):
    return create_engine(url.replace("postgresql:", f"postgresql+{driver}:"), poolclass=NullPool)


def binary_cursor(connection, **options):
    cursor = psycopg.Cursor(connection, **options)
    cursor.format = psycopg.pq.Format.BINARY
    return cursor


GERMAN = "?options=-cDateStyle%3DGerman"
FORMS = {
    "Session on psycopg": lambda url: Session(engine_for(url, "psycopg")),
    "Session on psycopg2": lambda url: Session(engine_for(url, "psycopg2")),
    "scoped_session": lambda url: scoped_session(sessionmaker(engine_for(url, "psycopg"))),
    "Connection": lambda url: engine_for(url, "psycopg").connect(),
    "psycopg": psycopg.connect,
    "psycopg with its own cursors": lambda url: psycopg.connect(
        url, row_factory=dict_row, cursor_factory=psycopg.RawCursor
    ),
    "psycopg that binds on the client": lambda url: psycopg.connect(
        url, cursor_factory=psycopg.ClientCursor
    ),
    "psycopg with binary cursors": lambda url: psycopg.connect(url, cursor_factory=binary_cursor),
    "psycopg in another DateStyle": lambda url: psycopg.connect(url + GERMAN),
    "Session in another DateStyle": lambda url: Session(engine_for(url + GERMAN, "psycopg")),
    "psycopg2 in another DateStyle": lambda url: psycopg2.connect(url + GERMAN),
    "psycopg2": lambda url: psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor),
}


@pytest.fixture(scope="module")
def orders(module_sandbox):
    return module_sandbox.load("apps.orders")


@pytest.fixture(params=FORMS)
def connect(request):
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(FORMS[request.param](url)))


@pytest.fixture
def session(connect, module_sandbox):
    return connect(module_sandbox.database_url)


@pytest.fixture
def order():
    return f"{secrets.token_hex(4)} 100% :x %(y)s 'é'"


def write_everything(orders, session, order):
    once, charge = orders.once, orders.charge
    calls = [charge.s(f"{order}a"), charge.s(f"{order}b")]
    for _ in range(2):
        once.enqueue_many(calls, session=session, group=order, then=orders.echo.s())
    once.enqueue(charge.s(order).set(countdown=60), session=session)
    once.publish(orders.app.signature("plain", (order,)), session=session)
    once.todos.add(order, pipeline="any", key=order, session=session)
    assert once.operations.cancel(f"charge:{order}b", session=session).state == "cancelled"


def rows(sandbox):
    tables = ("operations", "outbox", "events", "todos", "joins", "join_members")
    return [sandbox.sql(f"SELECT count(*) FROM {{schema}}.{table}") for table in tables]


def test_writes_appear_with_the_callers_commit(orders, module_sandbox, session, order):
    before = rows(module_sandbox)
    write_everything(orders, session, order)
    assert rows(module_sandbox) == before
    session.commit()
    assert orders.once.operations.get(f"charge:{order}").args == [order]
    assert orders.once.operations.get(f"charge:{order}b").state == "cancelled"
    assert orders.once.todos.get(order).title == order


def test_a_rollback_leaves_nothing(orders, module_sandbox, session, order):
    before = rows(module_sandbox)
    write_everything(orders, session, order)
    session.rollback()
    assert rows(module_sandbox) == before


def test_a_conflict_leaves_the_transaction_usable(orders, session, order):
    once, charge = orders.once, orders.charge
    first = once.enqueue(charge.s(order, 5), session=session)
    with pytest.raises(KeyConflict):
        once.enqueue_many([charge.s(f"{order}a"), charge.s(order, 9)], session=session)
    again = once.enqueue(charge.s(order, 5), session=session)
    session.commit()
    assert (first.created, again.created, again.created_at) == (True, False, first.created_at)
    assert once.operations.get(f"charge:{order}a") is None


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize(("options", "style"), [("", "ISO"), (GERMAN, "German")])
def test_a_connection_in_pipeline_mode_gets_true_answers_and_keeps_its_style(
    orders, module_sandbox, order, autocommit, options, style
):
    once, url = orders.once, module_sandbox.database_url + options
    with psycopg.connect(url, autocommit=autocommit) as connection, connection.pipeline():
        write_everything(orders, connection, order)
        both = [once.enqueue(orders.charge.s(f"{order}c"), session=connection) for _ in range(2)]
        assert [each.created for each in both] == [True, False]
        assert (once.operations.get(both[0].key) is not None) == autocommit
        assert connection.execute("SHOW DateStyle").fetchone()[0].startswith(style)
    assert once.operations.get(both[0].key) == both[1]


def test_a_session_that_reads_no_text_is_refused_by_name(orders, module_sandbox):
    connection = psycopg.connect(module_sandbox.database_url, client_encoding="SQL_ASCII")
    with connection, pytest.raises(SetupError, match="SQL_ASCII"):
        orders.once.enqueue(orders.charge.s(0), session=connection)


def test_a_two_phase_transaction_can_be_prepared(redis_server, tmp_path):
    with (
        LocalPostgres(settings={"max_prepared_transactions": 2}) as postgres,
        Sandbox(postgres, redis_server, tmp_path) as sandbox,
    ):
        orders, url = sandbox.load("apps.orders"), sandbox.database_url
        with Session(engine_for(url, "psycopg"), twophase=True) as session, session.begin():
            write_everything(orders, session, "orm")
        for driver in (psycopg, psycopg2):
            with closing(driver.connect(url)) as connection:
                connection.tpc_begin(connection.xid(1, driver.__name__, "shop"))
                write_everything(orders, connection, driver.__name__)
                connection.tpc_prepare()
                assert orders.once.operations.get(f"charge:{driver.__name__}") is None
                connection.tpc_commit()
        for order in ("orm", "psycopg", "psycopg2"):
            assert orders.once.operations.get(f"charge:{order}").state == "pending"


@pytest.fixture(scope="module")
def clone(orders, module_sandbox):
    """Has the same tables, and the same id."""
    server = module_sandbox.postgres_server.url
    name = module_sandbox.database_url.rpartition("/")[2]
    orders.once._runtime.close()
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}_clone TEMPLATE {name}")
        yield f"{module_sandbox.database_url}_clone"
        admin.execute(f"DROP DATABASE {name}_clone WITH (FORCE)")


def test_a_session_on_another_database_is_refused(orders, module_sandbox, clone, connect, order):
    for url in (clone, module_sandbox.postgres_server.url):
        with pytest.raises(SetupError, match="another database"):
            orders.once.enqueue(orders.charge.s(order), session=connect(url))
    assert orders.once.operations.get(f"charge:{order}") is None


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
def test_enqueue_many_on_a_connection_in_autocommit_is_still_all_or_nothing(
    orders, module_sandbox, driver, order
):
    once, charge = orders.once, orders.charge
    with closing(driver.connect(module_sandbox.database_url)) as connection:
        connection.autocommit = True
        once.enqueue_many([charge.s(order, 5)], session=connection)
        with pytest.raises(KeyConflict):
            once.enqueue_many([charge.s(f"{order}a"), charge.s(order, 9)], session=connection)
    assert once.operations.get(f"charge:{order}").state == "pending"
    assert once.operations.get(f"charge:{order}a") is None


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda url: engine_for(url, "psycopg"), "not this Engine"),
        (lambda url: url, "not this str"),
        (lambda url: AsyncSession(), "enqueue_async"),
        (lambda url: Session(), "no default engine"),
        (lambda url: Session(create_engine("sqlite://")), "connected to sqlite"),
    ],
)
def test_what_is_no_session_is_refused_with_advice(orders, module_sandbox, make, advice):
    with pytest.raises(SetupError, match=advice):
        orders.once.enqueue(orders.charge.s(0), session=make(module_sandbox.database_url))


@pytest.fixture(params=["psycopg", "asyncpg"])
def async_engine(request, module_sandbox):
    url = module_sandbox.database_url.replace("postgresql:", f"postgresql+{request.param}:")
    return create_async_engine(url, poolclass=NullPool)


@pytest.mark.parametrize(
    "form",
    [
        AsyncSession,
        lambda engine: engine.connect().start(),
        lambda engine: async_scoped_session(async_sessionmaker(engine), asyncio.current_task),
    ],
    ids=["AsyncSession", "AsyncConnection", "async_scoped_session"],
)
def test_an_async_session_decides_what_is_kept(orders, async_engine, form, order):
    once, charge = orders.once, orders.charge

    async def scenario():
        session = form(async_engine)
        session = await session if asyncio.iscoroutine(session) else session
        await once.enqueue_async(charge.s(f"{order}a"), session=session)
        await session.rollback()
        later = charge.s(order, 5).set(eta=datetime.now(UTC) + timedelta(hours=1))
        first = await once.enqueue_async(later, session=session)
        with pytest.raises(KeyConflict, match="cents differs"):
            await once.enqueue_async(charge.s(order, 9), session=session)
        again = await once.enqueue_async(charge.s(order, 5), session=session)
        assert once.operations.get(first.key) is None
        await session.commit()
        await session.close()
        return first, again

    first, again = asyncio.run(scenario())
    assert (first.created, again.created) == (True, False)
    assert once.operations.get(first.key) == again
    assert once.operations.get(f"charge:{order}a") is None


def test_every_other_write_runs_in_an_async_sessions_run_sync(orders, async_engine, order):
    async def scenario():
        async with AsyncSession(async_engine) as session, session.begin():
            await session.run_sync(lambda sync: write_everything(orders, sync, order))

    asyncio.run(scenario())
    assert orders.once.todos.get(order).title == order


@pytest.mark.timeout(60)
@pytest.mark.parametrize("has_session", [True, False])
def test_the_loop_runs_on_while_an_enqueue_waits_for_a_lock(
    orders, module_sandbox, async_engine, has_session, order
):
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"

    async def scenario():
        async with AsyncSession(async_engine) as holder, AsyncSession(async_engine) as other:
            await orders.once.enqueue_async(orders.charge.s(order), session=holder)
            second = asyncio.create_task(
                orders.once.enqueue_async(
                    orders.charge.s(order), session=other if has_session else None
                )
            )
            while not await asyncio.to_thread(module_sandbox.sql, waiting):
                assert not second.done()
            await holder.commit()
            return await second

    assert not asyncio.run(scenario()).created


def test_onceproofs_own_connections_are_never_used_on_the_loop(
    orders, async_engine, order, monkeypatch
):
    database = orders.once._runtime.database
    run, on_the_loop = database.run, []

    def watched(statement, **parameters):
        on_the_loop.append(False)
        with suppress(RuntimeError):
            on_the_loop[-1] = bool(asyncio.get_running_loop())
        return run(statement, **parameters)

    async def scenario():
        async with AsyncSession(async_engine) as session:
            await orders.once.enqueue_async(orders.charge.s(order, 5), session=session)
            with pytest.raises(KeyConflict):
                await orders.once.enqueue_async(orders.charge.s(order, 9), session=session)
            assert await session.scalar(text("SELECT 1")) == 1

    monkeypatch.setattr(database, "run", watched)
    asyncio.run(scenario())
    assert on_the_loop == [False, False]  # the check of the session, and the conflict's event


def test_a_session_that_is_not_async_is_refused(orders):
    with pytest.raises(SetupError, match=r"use once\.enqueue\(\)"):
        asyncio.run(orders.once.enqueue_async(orders.charge.s(0), session=Session()))
