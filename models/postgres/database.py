"""Onceproof's own connections to its schema."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
import sqlalchemy
from sqlalchemy import Engine

from ...config.per_process import PerProcess
from ..migrations.versions import HEAD
from . import installation
from .connections import Server
from .pool import Pool, PooledConnection
from .pools import Pools
from .sessions import Sessions
from .statement import Executor, Row, Statement


class Database:
    """An `Executor` on which each statement commits by itself."""

    def __init__(self, server: Server | str, schema: str, pool_size: int = 10) -> None:
        self.server = Server(server) if isinstance(server, str) else server
        self.schema = schema
        self._installation: str | None = None
        self._on_first_use: list[Callable[[], None]] = []
        self._sessions = Sessions(self, schema)
        self._pools = PerProcess(lambda: Pools(self.server, schema, pool_size))

    @property
    def engine(self) -> Engine:
        """For transactional bodies, migrations and queries that are built with SQLAlchemy."""
        return self._pools.get().engine

    @property
    def known_installation(self) -> str | None:
        """Asks no server, so it is None until the first use."""
        return self._installation

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        if self._installation is None:
            self.verify()
        with _Loan(self, self._pools.get().statements) as pooled:
            return pooled.run(statement, **parameters)

    def start(self, statement: Statement, /, **parameters: Any) -> Callable[[], list[Row]]:
        """Returns what waits for its rows. Until that is called, its connection stays taken."""
        self.verify()
        loan = _Loan(self, self._pools.get().statements)
        with loan as pooled:
            if not pooled.can_send:
                rows = pooled.run(statement, **parameters)
                return lambda: rows
            pooled.send(statement, parameters)
            pooled.finish_sending()
            loan.is_extended = True
        return loan.receive

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        self.verify()
        with _Loan(self, self._pools.get().statements) as pooled, pooled.atomic():
            yield pooled

    def on(self, session: object | None) -> Executor:
        """The caller's transaction if there is one, else this database."""
        return self if session is None else self._sessions.executor_for(session)

    def query(self, select: sqlalchemy.Executable) -> list[Row]:
        """Reads with a query that was put together for the occasion."""
        self.verify()
        with self.explained(), self.engine.connect() as connection:
            return [tuple(row) for row in connection.execute(select)]

    def verify(self) -> str:
        """Checks, once, that the schema is migrated. Returns the id of this installation."""
        if self._installation is None:
            with _Loan(self, self._pools.get().statements) as pooled:
                found = next(iter(pooled.run(installation.DESCRIBE)), None)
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

    def point_at(self, server: Server) -> None:
        """From now on, uses another database as if for the first time."""
        self.server = server
        self._installation = None
        self._sessions = Sessions(self, self.schema)
        self.close()

    def close(self) -> None:
        if pools := self._pools.forget():
            pools.close()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the driver's errors into ones that name the cause and the fix."""
        try:
            yield
        except (psycopg.Error, sqlalchemy.exc.DBAPIError) as error:
            cause: Any = getattr(error, "orig", error)
            raise self.server.explain(cause, self.schema) or error from None


class _Loan:
    """One use of a pooled connection."""

    __slots__ = ("_database", "_pool", "_pooled", "is_extended")

    def __init__(self, database: Database, pool: Pool) -> None:
        self._database = database
        self._pool = pool
        self.is_extended = False  # to the next `with`

    def receive(self) -> list[Row]:
        with self as pooled:
            return pooled.receive()

    def __enter__(self) -> PooledConnection:
        if not self.is_extended:
            self._pooled = self._pool.take()
        self.is_extended = False
        return self._pooled

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self.is_extended:
            return
        self._pool.give_back(self._pooled, error)
        if isinstance(error, psycopg.Error) and (
            explained := self._database.server.explain(error, self._database.schema)
        ):
            raise explained from None
