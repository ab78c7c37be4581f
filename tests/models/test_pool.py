import os
import signal
import threading

import psycopg
import pytest

from onceproof.models.postgres.connections import Server
from onceproof.models.postgres.pool import PooledConnection
from onceproof.models.postgres.statement import Statement
from support.waiting import eventually


@pytest.fixture
def pooled(sandbox):
    pooled = PooledConnection(Server(sandbox.database_url).connect(), sandbox.schema)
    yield pooled
    pooled.connection.close()


@pytest.mark.parametrize("code", ["23505", "40001", "P0001", "23999", "57999", "ZZ999"])
def test_an_error_is_the_one_that_psycopg_would_raise(pooled, code):
    sql = f"DO $$ BEGIN RAISE 'café' USING ERRCODE = '{code}', CONSTRAINT = 'one'; END $$"
    with pytest.raises(psycopg.Error) as theirs:
        pooled.connection.execute(sql)
    with pytest.raises(psycopg.Error) as ours:
        pooled.run(Statement(sql))
    assert (ours.type, str(ours.value)) == (theirs.type, str(theirs.value))
    assert (ours.value.sqlstate, ours.value.diag.constraint_name) == (code, "one")
    assert pooled.run(Statement("SELECT 1")) == [(1,)]


def test_a_server_that_hangs_up_is_heard_out(pooled):
    with pytest.raises(psycopg.errors.AdminShutdown):
        pooled.run(Statement("SELECT pg_terminate_backend(pg_backend_pid())"))
    with pytest.raises(psycopg.OperationalError):
        pooled.run(Statement("SELECT 1"))


def test_a_value_larger_than_the_sockets_buffer_goes_and_comes_back(pooled):
    text = "x" * 20_000_000
    assert pooled.run(Statement("SELECT %(text)s::text"), text=text) == [(text,)]


def test_ctrl_c_ends_the_wait_and_the_statement(pooled, sandbox):
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pooled.run(Statement("SELECT pg_sleep(200)"))
    finally:
        signal.signal(signal.SIGINT, before)
    state = f"SELECT state FROM pg_stat_activity WHERE pid = {pooled.connection.info.backend_pid}"
    eventually(lambda: sandbox.sql(state) == [("idle",)])
