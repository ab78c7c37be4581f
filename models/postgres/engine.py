"""SQLAlchemy on Onceproof's own connections, for transactional bodies, migrations and queries."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy
from psycopg import IsolationLevel, errors
from sqlalchemy import Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DisconnectionError

from .connections import Connection, is_open
from .metadata import PLACEHOLDER_SCHEMA


class LendingPool(sqlalchemy.Pool):
    """Has no limit, and keeps `size` connections. Unlike `QueuePool`, it can part with one."""

    def __init__(self, connect: Callable[[], Any], size: int) -> None:
        super().__init__(connect)
        self._size = size
        self._idle: deque[Any] = deque()

    def lend(self) -> Connection | None:
        """An idle connection, which is no longer this pool's."""
        with suppress(IndexError):
            entry = self._idle.pop()
            connection: Connection = entry.dbapi_connection
            entry.dbapi_connection = None
            return connection
        return None

    def close(self) -> None:
        self._size = 0
        self.dispose()

    def recreate(self) -> "LendingPool":
        return self

    def dispose(self) -> None:
        while connection := self.lend():
            connection.close()

    def _do_get(self) -> Any:
        with suppress(IndexError):
            return self._idle.pop()
        return self._create_connection()

    def _do_return_conn(self, record: Any) -> None:
        if record.dbapi_connection is not None and len(self._idle) < self._size:
            self._idle.append(record)
        else:
            record.close()


def new_engine(pool: LendingPool, schema: str, *, has_role: bool) -> Engine:
    """Its transactions are read committed, whatever the database's default."""
    engine = create_engine(
        "postgresql+psycopg://",
        pool=pool,
        use_native_hstore=False,
        execution_options={"schema_translate_map": {PLACEHOLDER_SCHEMA: schema}},
    )
    event.listen(engine, "checkout", _check_out)
    event.listen(engine, "handle_error", _drop_if_read_only)
    if has_role:
        event.listen(engine, "begin", _begin)
    return engine


def _check_out(connection: Connection, *_: object) -> None:
    if not is_open(connection):
        raise DisconnectionError
    if connection.autocommit:
        connection.autocommit = False
    connection.isolation_level = IsolationLevel.READ_COMMITTED


def _drop_if_read_only(context: ExceptionContext) -> None:
    if isinstance(context.original_exception, errors.ReadOnlySqlTransaction):
        context.is_disconnect = True


def _begin(connection: sqlalchemy.Connection) -> None:
    driver: Any = connection.connection.driver_connection
    if driver.each_transaction:
        driver.execute(driver.each_transaction)
