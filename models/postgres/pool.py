"""Onceproof's own connections, and their pool.

Every job makes two statements, so these go to libpq prepared and without a cursor. That spares
the worker about a third of what each costs through SQLAlchemy's pool and a psycopg cursor.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import generators
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from ...config.errors import Unavailable
from .connections import Server, is_open, is_pooled
from .statement import Executor, Row, Statement

# A prepared plan outlives the statistics that it was made from. One made while the outbox was
# empty would read the whole table for every job of the next backlog.
_SESSION_SETTINGS = (
    b"SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;"
    b"SET default_transaction_isolation = 'read committed'"
)
# A process that freezes inside a transaction must not keep its locks.
_BEGIN = (
    b"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '30s'"
)
_CAN_ROLL_BACK = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
_TRUSTED_FOR = 0.01
_WAIT_FOR_A_CONNECTION = 30.0


class PooledConnection:
    """One connection, as an `Executor`."""

    def __init__(self, server: Server, schema: str) -> None:
        self.connection = server.connect()
        self.used_at = 0.0
        self._schema = schema
        self._pgconn = self.connection.pgconn
        self._types = Transformer(self.connection)
        self._names: dict[Statement, bytes] = {}
        self._depth = 0
        # Behind a pooler, settings would leak to other clients, and nothing stays prepared.
        self._is_direct = not is_pooled(self.connection)
        if self._is_direct:
            self._command(_SESSION_SETTINGS)

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        sql, names = statement.numbered(self._schema)
        values = self._types.dump_sequence(
            [parameters[name] for name in names], [PyFormat.TEXT] * len(names)
        )
        if self._is_direct:
            name = self._names.get(statement) or self._prepare(statement, sql)
            self._pgconn.send_query_prepared(name, values)
        else:
            self._pgconn.send_query_params(sql, values)
        result = self._result()
        if not result.ntuples:
            return []
        self._types.set_pgresult(result)
        return self._types.load_rows(0, result.ntuples, tuple)

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        is_nested = self._depth > 0
        self._command(b"SAVEPOINT nested" if is_nested else _BEGIN)
        self._depth += 1
        try:
            yield self
        except Exception:
            if self._pgconn.transaction_status in _CAN_ROLL_BACK:
                self._command(b"ROLLBACK TO nested; RELEASE nested" if is_nested else b"ROLLBACK")
            raise
        finally:
            self._depth -= 1
        if self._command(b"RELEASE nested" if is_nested else b"COMMIT") == b"ROLLBACK":
            raise psycopg.errors.InFailedSqlTransaction("the transaction had already failed")

    def _prepare(self, statement: Statement, sql: bytes) -> bytes:
        name = b"onceproof_%d" % len(self._names)
        self._pgconn.send_prepare(name, sql)
        self._result()
        self._names[statement] = name
        return name

    def _command(self, sql: bytes) -> bytes | None:
        self._pgconn.send_query(sql)
        return self._result().command_status

    def _result(self) -> PGresult:
        # psycopg's own wait, which yields to gevent and to signals.
        results: list[PGresult] = self.connection.wait(generators.execute(self._pgconn))
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result, encoding=self.connection.info.encoding)
        return results[-1]


class Pool:
    """Belongs to one process."""

    def __init__(self, server: Server, schema: str, size: int) -> None:
        self._server = server
        self._schema = schema
        self._idle: deque[PooledConnection] = deque()
        self._room = threading.Semaphore(size)
        self._is_closed = False

    def take(self) -> PooledConnection:
        if not self._room.acquire(timeout=_WAIT_FOR_A_CONNECTION):
            raise Unavailable(
                f"All connections to Postgres at {self._server.address} stayed busy. "
                "Look for locks that are held for long, or raise the pool_size setting."
            )
        try:
            return self._idle_connection() or self._new_connection()
        except BaseException:
            self._room.release()
            raise

    def give_back(self, pooled: PooledConnection, error: BaseException | None) -> None:
        # A signal can leave a connection halfway through a reply, and a failover read-only.
        is_sound = error is None or (
            pooled.connection.pgconn.transaction_status == TransactionStatus.IDLE
            and (isinstance(error, psycopg.IntegrityError) or not isinstance(error, psycopg.Error))
        )
        if is_sound and not self._is_closed:
            pooled.used_at = time.monotonic()
            self._idle.append(pooled)
        else:
            pooled.connection.close()
        self._room.release()

    def close(self) -> None:
        self._is_closed = True
        while pooled := self._idle_connection():
            pooled.connection.close()

    def _idle_connection(self) -> PooledConnection | None:
        while True:
            try:
                pooled = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - pooled.used_at < _TRUSTED_FOR or is_open(pooled.connection):
                return pooled
            pooled.connection.close()

    def _new_connection(self) -> PooledConnection:
        try:
            return PooledConnection(self._server, self._schema)
        except psycopg.Error:
            raise Unavailable(
                f"Postgres at {self._server.address} closed a new connection. Check the server."
            ) from None
