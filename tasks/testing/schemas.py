"""Makes a test's schema, and drops it as soon as Postgres allows."""

import atexit
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from psycopg import errors

from ...jobs.admin.migrate import migrate
from ...jobs.errors import Unavailable
from ...models.postgres.connections import Server
from ..runtime import Runtime

# A transaction that outlasts its test, as that of Django's TestCase does, keeps its schema in use.
_still_in_use: list[tuple[Server, str]] = []


@contextmanager
def temporary_schema(runtime: Runtime) -> Iterator[None]:
    _drop_what_is_free()
    migrate(runtime.database)
    try:
        yield
    finally:
        runtime.close()  # first, or its threads could write the witness again
        if runtime.guard.claims.witnesses.forget():
            with suppress(Unavailable), closing(runtime.leases) as leases:
                leases.forget(runtime.database.verify())
        _still_in_use.append((runtime.database.server, runtime.database.schema))
        if not django_blocks():
            _drop_what_is_free()


def django_blocks() -> list[Any]:
    """The `atomic()` blocks that this thread is in."""
    django = sys.modules.get("django.db")
    if django is None or not sys.modules["django.conf"].settings.configured:
        return []
    connections = django.connections.all(initialized_only=True)
    return [block for connection in connections for block in connection.atomic_blocks]


def is_inside_atomic() -> bool:
    """Whether the test itself has opened one, apart from its test case's."""
    if not (blocks := django_blocks()):
        return False
    from ...models.postgres.django.database import is_from_test_case

    return not all(map(is_from_test_case, blocks))


@atexit.register
def _drop_what_is_free() -> None:
    for server, schema in _still_in_use.copy():
        with suppress(errors.LockNotAvailable):
            # A test database, or a private server, may be gone already.
            with suppress(Unavailable), server.connect() as connection, connection.transaction():
                connection.execute("SET LOCAL lock_timeout = '100ms'")
                connection.execute(f'DROP SCHEMA IF EXISTS "{schema}" CASCADE')
            _still_in_use.remove((server, schema))
