"""Onceproof's own connections to its schema."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
import sqlalchemy
from psycopg.pq import TransactionStatus
from sqlalchemy import Engine
from sqlalchemy.pool import PoolProxiedConnection

from ..config.errors import Unavailable
from ..config.processes import PerProcess
from . import installation
from .borrowed import Borrower, PsycopgExecutor
from .connections import Connection, Server, is_pooled, pooled_engine
from .metadata import PLACEHOLDER_SCHEMA
from .migrations.versions import HEAD
from .statement import Executor, Row, Statement

# A prepared plan outlives the statistics that it was made from. One made while the outbox was
# empty would read the whole table for every job of the next backlog.
_SESSION_SETTINGS = (
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;"
    "SET default_transaction_isolation = 'read committed'"
)
# A process that freezes inside a transaction must not keep its locks.
_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '30s'"
)


class Database:
    """An `Executor` on which each statement commits by itself."""

    def __init__(self, conninfo: str, schema: str, pool_size: int = 10) -> None:
        self.server = Server(conninfo)
        self.schema = schema
        self._installation: str | None = None
        self._on_first_use: list[Callable[[], None]] = []
        self._borrower = Borrower(self, schema)
        self._statements = PerProcess(
            lambda: pooled_engine(
                self._connect_for_statements,
                pool_size,
                max_overflow=0,
                isolation_level="AUTOCOMMIT",
                pool_reset_on_return=None,
            )
        )
        # Apart from the pool above, so that slow bodies cannot starve receipts and heartbeats.
        self._transactions = PerProcess(
            lambda: pooled_engine(
                self.server.connect,
                pool_size,
                max_overflow=-1,
                isolation_level="READ COMMITTED",
                execution_options={"schema_translate_map": {PLACEHOLDER_SCHEMA: schema}},
            )
        )

    @property
    def engine(self) -> Engine:
        """For transactional bodies, migrations and queries that are built with SQLAlchemy."""
        return self._transactions.get()

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        if self._installation is None:
            self.verify()
        with self._connection() as connection:
            cursor = connection.execute(statement.sql(self.schema), parameters)
            return cursor.fetchall() if cursor.rownumber is not None else []

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        self.verify()
        with self._connection() as connection:
            connection.execute(_BEGIN, prepare=False)
            try:
                yield PsycopgExecutor(connection, self.schema)
            except Exception:
                if not connection.closed:
                    connection.rollback()
                raise
            connection.commit()

    def on(self, session: object | None) -> Executor:
        """The caller's transaction if there is one, else this database."""
        return self if session is None else self._borrower.borrow(session)

    def query(self, select: sqlalchemy.Executable) -> list[Row]:
        """Reads with a query that was put together for the occasion."""
        self.verify()
        with self.explained(), self.engine.connect() as connection:
            return [tuple(row) for row in connection.execute(select)]

    def verify(self) -> str:
        """Checks, once, that the schema is migrated. Returns the id of this installation."""
        if self._installation is None:
            with self._connection() as connection:
                found = connection.execute(installation.DESCRIBE.sql(self.schema)).fetchone()
            # A later schema is accepted: a deploy migrates first, and replaces its workers after.
            if found is None or found[1] < HEAD:
                raise self.server.not_migrated(self.schema)
            self._installation = found[0]
            try:
                for callback in self._on_first_use:
                    callback()
            except BaseException:
                self._installation = None
                raise
        return self._installation

    def when_in_use(self, callback: Callable[[], None]) -> None:
        """Calls back now if the database has been reached before, else as soon as it is."""
        self._on_first_use.append(callback)
        if self._installation is not None:
            callback()

    def point_at(self, conninfo: str) -> None:
        """From now on, uses another database as if for the first time."""
        self.server = Server(conninfo)
        self._installation = None
        self._borrower = Borrower(self, self.schema)
        self.close()

    def close(self) -> None:
        for pool in (self._statements, self._transactions):
            if engine := pool.forget():
                engine.dispose()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the driver's errors into ones that name the cause and the fix."""
        try:
            yield
        except (psycopg.Error, sqlalchemy.exc.DBAPIError) as error:
            cause: Any = getattr(error, "orig", error)
            raise self.server.explain(cause, self.schema) or error from None

    def _connection(self) -> "_Loan":
        try:
            return _Loan(self, self._statements.get().raw_connection())
        except sqlalchemy.exc.TimeoutError:
            raise Unavailable(
                f"All connections to Postgres at {self.server.address} stayed busy. "
                "Look for locks that are held for long, or raise the pool_size setting."
            ) from None
        except (psycopg.Error, sqlalchemy.exc.DBAPIError):
            raise Unavailable(
                f"Postgres at {self.server.address} closed a new connection. Check the server."
            ) from None

    def _connect_for_statements(self) -> Connection:
        connection = self.server.connect()
        # Behind a pooler, settings would leak to other clients, and nothing is prepared.
        if not is_pooled(connection):
            connection.execute(_SESSION_SETTINGS, prepare=False)
            connection.prepare_threshold = 1
        return connection


class _Loan:
    """One use of a pooled connection."""

    def __init__(self, database: Database, pooled: PoolProxiedConnection) -> None:
        self._database = database
        self._pooled = pooled
        self._connection: Connection = pooled.driver_connection  # type: ignore[assignment]

    def __enter__(self) -> Connection:
        return self._connection

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self._pooled.close()
            return
        explained = None
        if isinstance(error, psycopg.Error):
            explained = self._database.server.explain(error, self._database.schema)
        # A signal, such as a soft time limit, can leave a connection halfway through a reply.
        idle = self._connection.pgconn.transaction_status == TransactionStatus.IDLE
        if isinstance(explained, Unavailable) or not idle:
            self._pooled.invalidate()
        self._pooled.close()
        if explained:
            raise explained from None
