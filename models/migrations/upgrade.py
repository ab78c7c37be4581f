"""Brings a schema up to date, inside the transaction that it is given."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, text

from .versions import HEAD

# Alembic keeps its context in module globals.
_one_thread = threading.Lock()


def upgrade(connection: Connection, schema: str, revision: str = HEAD) -> None:
    """Revisions name no schema: it is first on the search path."""
    lock = text("SELECT pg_advisory_xact_lock(hashtext('onceproof migrate'), hashtext(:schema))")
    config = Config(attributes={"connection": connection, "schema": schema})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _one_thread:
        connection.execute(lock, {"schema": schema})
        # IF NOT EXISTS would demand the right to create schemas, even when this one is there.
        exists = text("SELECT 1 FROM pg_namespace WHERE nspname = :schema")
        if not connection.scalar(exists, {"schema": schema}):
            connection.execute(text(f'CREATE SCHEMA "{schema}"'))
        connection.execute(text(f'SET LOCAL search_path = "{schema}"'))
        if current_revision(connection, schema) < revision:
            command.upgrade(config, revision)


def current_revision(connection: Connection, schema: str) -> str:
    """Empty if the schema has never been migrated."""
    exists = text(
        "SELECT 1 FROM pg_tables WHERE schemaname = :schema AND tablename = 'onceproof_version'"
    )
    if not connection.scalar(exists, {"schema": schema}):
        return ""
    version = text(f'SELECT version_num FROM "{schema}".onceproof_version')
    return str(connection.scalar(version) or "")
