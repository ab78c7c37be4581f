"""SQLAlchemy on one of Django's connections. Only Django ends the transaction."""

from functools import cache
from typing import Any

import psycopg
from django.db import connections
from sqlalchemy import Engine, NullPool, create_engine, event
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.dialects.postgresql.psycopg2 import PGDialect_psycopg2

from ..metadata import PLACEHOLDER_SCHEMA


class _Bridge:
    def _leave_alone(self, *_: Any) -> None:
        pass

    on_connect: Any = _leave_alone
    do_commit: Any = _leave_alone
    do_rollback: Any = _leave_alone
    do_close: Any = _leave_alone
    do_terminate: Any = _leave_alone
    # Releasing one would also release those of the `atomic()` blocks that were entered since.
    do_release_savepoint: Any = _leave_alone


class PsycopgBridge(_Bridge, PGDialect_psycopg):
    supports_statement_cache = True


class Psycopg2Bridge(_Bridge, PGDialect_psycopg2):
    supports_statement_cache = True


registry.register("postgresql.onceproof_psycopg", __name__, "PsycopgBridge")
registry.register("postgresql.onceproof_psycopg2", __name__, "Psycopg2Bridge")


@cache
def bridge_engine(alias: str, schema: str) -> Engine:
    """Each of its connections is the calling thread's own Django connection."""
    is_psycopg2 = connections[alias].Database is not psycopg
    engine = create_engine(
        f"postgresql+onceproof_psycopg{'2' * is_psycopg2}://",
        creator=lambda: connections[alias].connection,
        poolclass=NullPool,
        use_native_hstore=False,
        execution_options={"schema_translate_map": {PLACEHOLDER_SCHEMA: schema}},
    )
    undo = _undo_psycopg2_loaders if is_psycopg2 else _undo_psycopg_loaders
    event.listen(engine, "before_cursor_execute", undo)
    return engine


# Django has the driver leave JSON as text and may drop time zones. SQLAlchemy expects neither.


def _undo_psycopg_loaders(_connection: object, cursor: Any, *_: object) -> None:
    for name in ("jsonb", "timestamptz"):
        oid = psycopg.adapters.types[name].oid
        usual = psycopg.adapters.get_loader(oid, psycopg.pq.Format.TEXT)
        cursor.adapters.register_loader(oid, usual)


def _undo_psycopg2_loaders(_connection: object, cursor: Any, *_: object) -> None:
    from psycopg2.extras import register_default_jsonb

    register_default_jsonb(cursor)
