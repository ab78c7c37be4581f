"""An installation moves to another database, which gets its rows and none of its sequences."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from onceproof.config.local.postgres import LocalPostgres
from support.commands import Commands
from support.sandbox import Sandbox
from support.waiting import eventually

TABLES = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname = '{schema}'"
SEQUENCES = "SELECT sequencename FROM pg_sequences WHERE schemaname = '{schema}'"


def restart_sequences(sandbox):
    for (name,) in sandbox.sql(SEQUENCES):
        sandbox.sql(f"ALTER SEQUENCE {{schema}}.{name} RESTART")


def contents(sandbox):
    return {
        name: sorted(sandbox.sql(f"SELECT t::text FROM {name} t"))
        for (name,) in sandbox.sql(TABLES)
    }


@pytest.fixture
def pair(redis_server, tmp_path_factory):
    with (
        LocalPostgres(settings={"wal_level": "logical"}) as postgres,
        Sandbox(postgres, redis_server, tmp_path_factory.mktemp("old")) as old,
        Sandbox(postgres, redis_server, tmp_path_factory.mktemp("new")) as new,
    ):
        new.schema = new.env["ONCEPROOF_SCHEMA"] = old.schema
        yield old, new


def test_after_a_move_no_event_is_skipped_and_operations_stay_in_order(pair):
    old, new = pair
    after, before = new.load("apps.subscribers"), old.load("apps.subscribers")
    new.sql(f"TRUNCATE {', '.join(name for (name,) in new.sql(TABLES))}")
    old.sql("CREATE PUBLICATION move FOR ALL TABLES")
    old.sql("SELECT pg_create_logical_replication_slot('move', 'pgoutput')")
    new.sql(
        f"CREATE SUBSCRIPTION move CONNECTION '{old.database_url}' PUBLICATION move "
        "WITH (create_slot = false)"
    )
    for name in range(5):
        before.work(name)
    cursor = before.once.events.list()[-1].cursor
    Commands(before)("prune --older-than 0s --yes")
    assert before.once.events.list() == []
    eventually(lambda: contents(new) == contents(old), "the copy")
    new.sql("DROP SUBSCRIPTION move")

    after.once.enqueue(after.work.s("new"))

    assert [event.key for event in after.once.events.list(since=cursor)] == ["work:new"]
    assert [each.key for each in after.once.operations.list(limit=2)] == ["work:new", "work:4"]


def test_every_table_has_a_replica_identity(module_sandbox):
    module_sandbox.load("apps.exports")
    assert not module_sandbox.sql(
        """SELECT relname FROM pg_class c
        WHERE relnamespace = '{schema}'::regnamespace AND relkind = 'r' AND NOT EXISTS (
            SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary
        )"""
    )


def test_every_sequence_that_numbers_rows_mends_itself(module_sandbox):
    module_sandbox.load("apps.exports")
    defaults = module_sandbox.sql(
        "SELECT column_default FROM information_schema.columns WHERE table_schema = '{schema}'"
    )
    mending = " ".join(text for (text,) in defaults if text and "catch_up_sequences" in text)
    others = [name for (name,) in module_sandbox.sql(SEQUENCES) if name not in mending]
    assert others == ["event_cursors", "joins_watched_until"]  # that one only holds a time


def test_senders_that_race_on_restarted_sequences_lose_nothing(module_sandbox):
    once = module_sandbox.load("apps.exports").once

    def add(name):
        once.todos.add("Export", pipeline="export", key=name)
        once.todos.cancel(name)

    for number in range(8):
        add(f"old:{number}")
    restart_sequences(module_sandbox)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, [f"new:{number}" for number in range(8)]))

    ages = ["new"] * 8 + ["old"] * 8
    assert [todo.key[:3] for todo in once.todos.list()] == ages
    of_todos = [event for event in once.events.list() if event.type.startswith("todo.")]
    assert [event.key[:3] for event in of_todos][::-2] == ages
    assert module_sandbox.sql("SELECT count(*) FROM {schema}.outbox") == [(16,)]


def test_sweeper_mends_a_sequence_that_was_copied_before_the_last_rows(sandbox):
    app = sandbox.load("apps.subscribers")
    for name in range(5):
        app.work(name)
    sandbox.sql("SELECT setval('{schema}.operations_id_seq', min(id)) FROM {schema}.operations")
    [chore] = (each for each in app.once._runtime.chores("w") if each.name == "sequences")
    chore.run_once()
    app.work("new")
    assert app.once.operations.list(limit=1)[0].key == "work:new"
