"""One row that tells this installation from any other."""

from sqlalchemy import Column, Table, Text

from .metadata import metadata
from .statement import Executor, Statement

installation = Table("installation", metadata, Column("id", Text, primary_key=True))

DESCRIBE = Statement(
    "SELECT id, version_num FROM {schema}.installation, {schema}.onceproof_version"
)

_EXISTS = Statement("""
    SELECT 1 FROM pg_catalog.pg_tables
    WHERE schemaname = %(schema)s::text AND tablename = 'installation'
""")
_ID = Statement("SELECT id FROM {schema}.installation")


def id_behind(executor: Executor, schema: str) -> str | None:
    # Asked in two steps, because an error would abort the caller's transaction.
    return str(executor.run(_ID)[0][0]) if executor.run(_EXISTS, schema=schema) else None
