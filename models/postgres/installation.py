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
# A copy, such as a replica, a restored dump or a clone for tests, has the same id.
_WHEREABOUTS = Statement("""
    SELECT id, current_database()::text, extract(epoch FROM pg_postmaster_start_time())::text
    FROM {schema}.installation
""")


def is_same(ours: Executor, theirs: Executor, schema: str) -> bool:
    """Whether two connections lead to the very same tables."""
    expected = ours.run(_WHEREABOUTS)
    # Asked in two steps, because an error would abort the caller's transaction.
    return bool(theirs.run(_EXISTS, schema=schema)) and theirs.run(_WHEREABOUTS) == expected
