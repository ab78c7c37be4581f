"""Running statements in a transaction that belongs to the caller. Nothing here ends it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import psycopg
import sqlalchemy
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from ..config.errors import SetupError
from . import installation
from .statement import Executor, Row, Statement


class PsycopgExecutor:
    def __init__(self, connection: psycopg.Connection[Any], schema: str) -> None:
        self._connection = connection
        self._schema = schema

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        with self._connection.cursor(row_factory=tuple_row) as cursor:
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
    return sqlalchemy.text(re.sub(r"%\((\w+)\)s", r"(:\1)", sql))


class Borrower:
    """Wraps what was passed as `session=`, after checking that it leads to our own tables."""

    def __init__(self, schema: str, own_installation: Callable[[], str]) -> None:
        self._schema = schema
        self._own_installation = own_installation
        self._checked: WeakSet[object] = WeakSet()

    def borrow(self, session: object) -> Executor:
        executor, origin = self._wrap(session)
        if origin not in self._checked:
            if self._own_installation() != installation.id_behind(executor, self._schema):
                raise SetupError(
                    "This session is connected to another database than Onceproof's, so the two "
                    "cannot commit together. Point the database_url setting at the same database, "
                    "or leave session= out."
                )
            self._checked.add(origin)
        return executor

    def _wrap(self, session: object) -> tuple[Executor, object]:
        if isinstance(session, psycopg.Connection):
            return PsycopgExecutor(session, self._schema), session
        connection = session if isinstance(session, sqlalchemy.Connection) else _of_orm(session)
        if connection is None or connection.dialect.name != "postgresql":
            raise SetupError(
                "session= takes a SQLAlchemy Session or Connection, or a psycopg connection, "
                f"to Postgres; not this {type(session).__name__}. "
                "With an AsyncSession, use once.enqueue_async()."
            )
        return SQLAlchemyExecutor(connection, self._schema), connection.engine


def _of_orm(session: object) -> sqlalchemy.Connection | None:
    from sqlalchemy.orm import Session, scoped_session

    return session.connection() if isinstance(session, Session | scoped_session) else None
