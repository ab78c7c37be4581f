"""Running statements in a transaction that belongs to the caller. Nothing here ends it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import psycopg
import sqlalchemy
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from ...config.errors import SetupError
from . import installation
from .session_modes import OtherDateStyle, TwoPhase
from .statement import Executor, Row, Statement

_ALLOWS_TWO_PHASE = Statement("SELECT current_setting('max_prepared_transactions')::int > 0")


class PsycopgExecutor:
    def __init__(self, connection: psycopg.Connection[Any], schema: str) -> None:
        self._connection = connection
        self._schema = schema

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        connection = self._connection
        # The caller's own kind may take other placeholders. Only where it binds is kept.
        theirs = connection.cursor_factory
        binds_here = isinstance(theirs, type) and issubclass(theirs, psycopg.ClientCursor)
        kind = psycopg.ClientCursor if binds_here else psycopg.Cursor
        with kind(connection, row_factory=tuple_row) as cursor:
            # In a pipeline, the result arrives only at the end of such a block.
            with connection.pipeline() if connection.pgconn.pipeline_status else nullcontext():
                cursor.execute(statement.sql(self._schema), parameters)
            return cursor.fetchall() if cursor.rownumber is not None else []

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        connection = self._connection
        if not connection.autocommit and connection.pgconn.transaction_status == (
            TransactionStatus.IDLE
        ):
            # Opens the caller's transaction. Without one, the block below would commit.
            connection.execute("SELECT 1")
        with connection.transaction():
            yield self


class Psycopg2Executor:
    def __init__(self, connection: Any, schema: str) -> None:
        self._connection = connection
        self._schema = schema

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        return self._execute(statement.sql(self._schema), parameters)

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        connection = self._connection
        if connection.autocommit and connection.info.transaction_status == TransactionStatus.IDLE:
            begin, keep, undo = "BEGIN", "COMMIT", "ROLLBACK"
        else:
            begin, keep = "SAVEPOINT onceproof", "RELEASE onceproof"
            undo = f"ROLLBACK TO onceproof; {keep}"
        self._execute(begin)
        try:
            yield self
        except BaseException:
            if not connection.closed:
                self._execute(undo)
            raise
        self._execute(keep)

    def _execute(self, sql: str, parameters: dict[str, Any] | None = None) -> list[Row]:
        from psycopg2.extensions import cursor as tuple_cursor

        with self._connection.cursor(cursor_factory=tuple_cursor) as cursor:
            cursor.execute(sql, parameters)
            return cursor.fetchall() if cursor.description is not None else []


class SQLAlchemyExecutor:
    def __init__(self, connection: sqlalchemy.Connection, schema: str) -> None:
        self._connection = connection
        self._schema = schema

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        result = self._connection.execute(_as_text(statement.sql(self._schema)), parameters)
        return [tuple(row) for row in result] if result.returns_rows else []

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        if getattr(self._connection.connection.dbapi_connection, "autocommit", False):
            raise SetupError(
                "This session is in AUTOCOMMIT mode, so it has no transaction to join. "
                "Pass one that has, or leave session= out."
            )
        with self._connection.begin_nested():
            yield self


@lru_cache(maxsize=256)
def _as_text(sql: str) -> sqlalchemy.TextClause:
    escaped = re.sub(r"(?<![:\w]):(?=\w)", r"\\:", sql)
    return sqlalchemy.text(
        re.sub(r"%\((\w+)\)s|%%", lambda found: f"(:{found[1]})" if found[1] else "%", escaped)
    )


class Sessions:
    """Wraps what was passed as `session=`, after checking that it leads to our own tables."""

    def __init__(self, own: Executor, schema: str) -> None:
        self._own = own
        self._schema = schema
        self._checked: WeakSet[object] = WeakSet()
        self._allows_two_phase: bool | None = None

    def executor_for(self, session: object) -> Executor:
        executor, origin = self._wrap(session)
        if origin not in self._checked:
            if not installation.is_same(self._own, executor, self._schema):
                raise SetupError(
                    "This session is connected to another database than Onceproof's, so the two "
                    "cannot commit together. Point the database_url setting at the same database, "
                    "or leave session= out."
                )
            self._checked.add(origin)
        return executor

    def _wrap(self, session: object) -> tuple[Executor, object]:
        if isinstance(session, psycopg.Connection):
            executor = self._for_driver(PsycopgExecutor(session, self._schema))
            return _readable(executor, session), session
        psycopg2 = sys.modules.get("psycopg2.extensions")
        if psycopg2 and isinstance(session, psycopg2.connection):
            return self._for_driver(Psycopg2Executor(session, self._schema)), session
        connection = session if isinstance(session, sqlalchemy.Connection) else _of_orm(session)
        if connection is None:
            raise SetupError(
                "session= takes a SQLAlchemy Session or Connection, or a psycopg connection; "
                f"not this {type(session).__name__}. With an AsyncSession, use "
                "`await once.enqueue_async()`. Django's transaction is joined without session=."
            )
        if connection.dialect.name != "postgresql":
            raise SetupError(
                f"This session is connected to {connection.dialect.name}, so it cannot commit "
                "together with Onceproof's Postgres. Leave session= out."
            )
        executor = SQLAlchemyExecutor(connection, self._schema)
        if isinstance(connection.get_transaction(), sqlalchemy.TwoPhaseTransaction):
            executor = TwoPhase(executor)
        # Each `execution_options()` makes another engine on the same pool.
        return _readable(executor, connection.connection.driver_connection), connection.engine.pool

    def _for_driver(self, executor: Executor) -> Executor:
        """A driver does not tell whether `tpc_begin()` opened its transaction, so any may be."""
        if self._allows_two_phase is None:
            self._allows_two_phase = self._own.run(_ALLOWS_TWO_PHASE)[0][0]
        return TwoPhase(executor) if self._allows_two_phase else executor


def _readable(executor: Executor, driver: object) -> Executor:
    """Other drivers see to these settings themselves."""
    if not isinstance(driver, psycopg.Connection | psycopg.AsyncConnection):
        return executor
    if driver.pgconn.parameter_status(b"client_encoding") == b"SQL_ASCII":
        raise SetupError(
            "This session's client_encoding is SQL_ASCII, in which psycopg reads no text. "
            "Connect with client_encoding=utf8, or leave session= out."
        )
    style = driver.pgconn.parameter_status(b"DateStyle") or b"ISO"
    return executor if style.startswith(b"ISO") else OtherDateStyle(executor, style.decode())


def _of_orm(session: object) -> sqlalchemy.Connection | None:
    from sqlalchemy.orm import Session, scoped_session

    if not isinstance(session, Session | scoped_session):
        return None
    try:
        return session.connection()
    except sqlalchemy.exc.UnboundExecutionError:
        raise SetupError(
            "This session has no default engine. Pass the connection to Onceproof's database: "
            'session=session.connection(bind_arguments={"mapper": YourModel}).'
        ) from None
