import importlib
import pkgutil
import re
import threading
from pathlib import Path

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import MetaData

import onceproof.models
from onceproof import SetupError, State
from onceproof.jobs.admin.migrate import migrate
from onceproof.models.migrations.versions import HEAD
from onceproof.models.moves import Transition
from onceproof.models.postgres import pool
from onceproof.models.postgres.database import Database
from onceproof.models.postgres.metadata import metadata
from onceproof.models.postgres.statement import Statement

MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(onceproof.models.__path__, "onceproof.models.")
    if not module.ispkg and "django" not in module.name and "migrations" not in module.name
]
STATEMENTS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": value
    for module in MODULES
    for name, value in vars(module).items()
    if isinstance(value, Statement)
}
ALLOWED = {
    "pending": "awaiting_review running cancelled expired outcome_unknown succeeded failed aborted",
    "awaiting_review": "pending denied expired cancelled",
    "running": "succeeded failed pending outcome_unknown cancelled aborted",
    "outcome_unknown": "succeeded failed pending aborted",
    "failed": "pending succeeded",
}


@pytest.fixture(scope="module")
def database(module_sandbox):
    database = Database(module_sandbox.database_url, module_sandbox.schema)
    migrate(database)
    yield database
    database.close()


def test_head_names_the_last_revision():
    [folder] = importlib.import_module("onceproof.models.migrations").__path__
    assert ScriptDirectory(folder).get_heads() == [HEAD]


def test_migrations_equal_the_tables(database):
    expected = MetaData()
    for table in metadata.sorted_tables:
        table.to_metadata(expected, schema=database.schema)
    options = {
        "include_schemas": True,
        "include_name": lambda name, kind, _: (
            name == database.schema if kind == "schema" else name != "outbox_due_by_line"
        ),
        "version_table": "onceproof_version",
        "version_table_schema": database.schema,
    }
    with database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, expected) == []


def test_every_statement_fits_the_tables(database, module_sandbox):
    assert len(STATEMENTS) > 50
    with psycopg.connect(module_sandbox.database_url, autocommit=True) as connection:
        for name, statement in STATEMENTS.items():
            answer = connection.pgconn.prepare(b"", statement.numbered(database.schema)[0])
            assert answer.error_message == b"", name


def index_searches(node):
    if "Index Cond" in node:
        yield node["Index Name"], node["Index Cond"]
    for child in node.get("Plans", ()):
        yield from index_searches(child)


def test_no_plan_made_on_empty_tables_reads_a_whole_index_to_find_a_row(sandbox):
    """The outbox is usually empty when it is analysed, and a prepared plan then meets a backlog."""
    sandbox.load("apps.shop")
    sandbox.sql("VACUUM ANALYZE")
    first_columns = dict(
        sandbox.sql(
            """SELECT relname, pg_get_indexdef(indexrelid, 1, true)
            FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid"""
        )
    )
    first_columns["outbox_due_by_line"] = r"\(*CASE"  # as `line_of` is written out
    found = set()
    with psycopg.connect(sandbox.database_url, autocommit=True) as connection:
        connection.execute(pool._SESSION_SETTINGS + b"; SET plan_cache_mode = force_generic_plan")
        for number, (name, statement) in enumerate(STATEMENTS.items()):
            sql, names = statement.numbered(sandbox.schema)
            connection.pgconn.prepare(b"p%d" % number, sql)
            values = f"({', '.join(['NULL'] * len(names))})" if names else ""
            [[[plan]]] = connection.execute(f"EXPLAIN (FORMAT JSON) EXECUTE p{number}{values}")
            found |= {
                (name, index)
                for index, condition in index_searches(plan["Plan"])
                if not re.search(rf"\({first_columns[index]}[ ,]", condition)
            }
    # Tables that only grow are soon analysed again, which is enough for what no job waits for.
    urgent = {name for name, index in found if "outbox" in index or "transitions" in name}
    assert urgent == set()


@pytest.mark.parametrize("before", State)
def test_the_database_allows_only_the_listed_transitions(database, module_sandbox, before):
    allowed = set()
    for after in set(State) - {before}:
        key = f"{before} to {after}"
        module_sandbox.sql(
            "INSERT INTO {schema}.operations (key, task, task_id, state) VALUES (%s, 't', 'i', %s)",
            [key, str(before)],
        )
        try:
            change = "UPDATE {schema}.operations SET state = %s WHERE key = %s"
            module_sandbox.sql(change, [str(after), key])
            allowed.add(after)
        except psycopg.errors.CheckViolation:
            pass
    assert allowed == set(ALLOWED.get(before, "").split())
    assert allowed == {each.target for each in Transition if before in each.sources} - {before}


def test_the_database_refuses_to_call_cancelled_what_may_be_applied(database, module_sandbox):
    module_sandbox.sql(
        "INSERT INTO {schema}.operations (key, task, task_id, state, maybe_applied)"
        " VALUES ('doubt', 't', 'i', 'pending', true)"
    )
    with pytest.raises(psycopg.errors.CheckViolation):
        module_sandbox.sql("UPDATE {schema}.operations SET state = 'cancelled' WHERE key = 'doubt'")


def test_many_processes_may_migrate_at_once(sandbox):
    program = "import apps.shop as shop; shop.once.migrate()"
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(sandbox.run("python", "-c", program)))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 3
    assert sandbox.sql("SELECT count(*) FROM {schema}.installation") == [(1,)]


def test_migrating_leaves_the_applications_own_tables_alone(sandbox):
    sandbox.sql("CREATE TABLE alembic_version (version_num text)")
    sandbox.sql("CREATE TABLE operations (theirs int)")
    sandbox.load("apps.shop").once.migrate()
    public = sandbox.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")
    assert public == [("alembic_version",), ("operations",)]
    assert sandbox.sql("SELECT * FROM alembic_version") == []


def test_a_schema_that_is_behind_is_refused_and_a_later_one_is_used(sandbox):
    migrate(older := Database(sandbox.database_url, sandbox.schema))
    older.close()
    database = Database(sandbox.database_url, sandbox.schema)
    sandbox.sql("UPDATE {schema}.onceproof_version SET version_num = '0000'")
    with pytest.raises(SetupError, match="onceproof migrate"):
        database.verify()
    sandbox.sql("UPDATE {schema}.onceproof_version SET version_num = '9999'")
    migrate(database)
    assert database.verify()
    database.close()


def test_only_its_own_modules_write_the_outbox():
    models = Path(onceproof.models.__file__).parent
    writes = re.compile(r"(INSERT INTO|UPDATE|DELETE FROM) \{+schema\}+\.outbox")
    sources = [
        path
        for layer in ("models", "jobs", "tasks")
        for path in (models.parent / layer).rglob("*.py")
    ]
    writers = {path.name for path in sources if writes.search(path.read_text())}
    ours = {"outbox_writes.py", "outbox_relay.py", "outbox_holdings.py", "held_messages.py"}
    assert writers == ours
