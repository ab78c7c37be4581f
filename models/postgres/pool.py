"""Onceproof's own connections, and their pool.

Every job makes two statements, so these go to libpq prepared and without a cursor. That spares
the worker about a third of what each costs through SQLAlchemy's pool and a psycopg cursor.
"""

import queue
import select
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from ...config.errors import Unavailable
from .connections import Connection, Server, is_open, too_large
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
# Postgres hangs up on a message of a gigabyte, which would look like an outage.
_LARGEST_STATEMENT = 10**9
_TRUSTED_FOR = 0.01
_WAIT_FOR_A_CONNECTION = 30.0
# A signal that another thread received is handled only once this one wakes.
_WAKE_EVERY_MS = 100


class PooledConnection:
    """One connection, as an `Executor`."""

    def __init__(self, connection: Connection, schema: str) -> None:
        self.connection = connection
        self.used_at = 0.0
        self._schema = schema
        self._pgconn = self.connection.pgconn
        self._types = Transformer(self.connection)
        self._names: dict[Statement, bytes] = {}
        self._depth = 0
        # Behind a pooler, settings would leak to other clients, and nothing stays prepared.
        # So if its defaults are not ours, each statement there needs a transaction to set them in.
        self._is_direct = not connection.is_pooled
        self._begin = b"; ".join(filter(None, [_BEGIN, connection.each_transaction]))
        is_stricter = connection.default_isolation != "read committed"
        self._needs_begin = is_stricter or bool(connection.each_transaction)
        if self._is_direct:
            self._command(_SESSION_SETTINGS)

    @property
    def can_send(self) -> bool:
        """Whether a statement needs no transaction around it."""
        return self._is_direct or not self._needs_begin or self._depth > 0

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        if not self.can_send:
            with self.atomic():
                return self.run(statement, **parameters)
        self.send(statement, parameters)
        return self.receive()

    def send(self, statement: Statement, parameters: Mapping[str, Any]) -> None:
        sql, names = statement.numbered(self._schema)
        values = self._types.dump_sequence(
            [parameters[name] for name in names], [PyFormat.TEXT] * len(names)
        )
        if (size := sum(map(len, filter(None, values)))) > _LARGEST_STATEMENT:
            raise too_large(f"it has {size:,} bytes")
        if self._is_direct:
            name = self._names.get(statement) or self._prepare(statement, sql)
            self._pgconn.send_query_prepared(name, values)
        else:
            self._pgconn.send_query_params(sql, values)

    def finish_sending(self) -> None:
        while self._pgconn.flush():
            self._wait(select.POLLIN | select.POLLOUT)

    def receive(self) -> list[Row]:
        result = self._result()
        if not result.ntuples:
            return []
        self._types.set_pgresult(result)
        return self._types.load_rows(0, result.ntuples, tuple)

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        is_nested = self._depth > 0
        self._command(b"SAVEPOINT nested" if is_nested else self._begin)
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

    def forget_statements(self) -> None:
        if self._names:
            self._command(b";".join(b"DEALLOCATE " + name for name in self._names.values()))
            self._names.clear()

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
        """The last result of what was just sent, or else its first error."""
        pgconn = self._pgconn
        results: list[PGresult] = []
        try:
            self.finish_sending()
            while True:
                while pgconn.is_busy():
                    self._wait(select.POLLIN)
                if (result := pgconn.get_result()) is None:
                    break
                results.append(result)
        except psycopg.OperationalError:
            # A server that hangs up may first have said why.
            if not any(result.status == ExecStatus.FATAL_ERROR for result in results):
                raise
        except (KeyboardInterrupt, SystemExit):
            with suppress(psycopg.Error):
                self.connection.cancel_safe(timeout=5)
            raise
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise _error_in(result, self.connection.info.encoding)
        return results[-1]

    def _wait(self, events: int) -> None:
        # Looked up each time, since gevent replaces it with one that yields.
        poller = select.poll()
        poller.register(self._pgconn.socket, events)
        while not poller.poll(_WAKE_EVERY_MS):
            pass
        self._pgconn.consume_input()


def _error_in(result: PGresult, encoding: str) -> psycopg.Error:
    sqlstate = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    kind = _error_class(sqlstate)
    return kind(result.get_error_message(encoding), info=result, encoding=encoding)


def _error_class(sqlstate: str) -> type[psycopg.Error]:
    if not sqlstate:  # libpq's own, about the connection
        return psycopg.OperationalError
    with suppress(KeyError):
        return psycopg.errors.lookup(sqlstate)
    # A code that is newer than psycopg gets the DB-API class of its family.
    with suppress(KeyError):
        return psycopg.errors.lookup(f"{sqlstate[:2]}000").__bases__[0]
    return psycopg.DatabaseError


class Pool:
    """Belongs to one process."""

    def __init__(
        self, server: Server, schema: str, size: int, connect: Callable[[], Connection]
    ) -> None:
        self._server = server
        self._connect = connect
        self._schema = schema
        self._idle: deque[PooledConnection] = deque()
        # A semaphore, at a tenth of the cost of `threading`'s.
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(size):
            self._room.put(None)
        self._is_closed = False

    def take(self) -> PooledConnection:
        try:
            self._room.get(timeout=_WAIT_FOR_A_CONNECTION)
        except queue.Empty:
            raise Unavailable(
                f"All connections to Postgres at {self._server.address} stayed busy. "
                "Look for locks that are held for long, or raise the pool_size setting."
            ) from None
        try:
            return self._idle_connection() or self._new_connection()
        except BaseException:
            self._room.put(None)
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
        self._room.put(None)

    def lend(self) -> Connection | None:
        """An idle connection, which is no longer this pool's."""
        while pooled := self._idle_connection():
            with suppress(psycopg.Error):
                pooled.forget_statements()
                return pooled.connection
            pooled.connection.close()
        return None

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
        connection = self._connect()
        try:
            return PooledConnection(connection, self._schema)
        except psycopg.Error:
            connection.close()
            raise Unavailable(
                f"Postgres at {self._server.address} closed a new connection. Check the server."
            ) from None
