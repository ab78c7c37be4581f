"""The transaction that a transactional body shares with its receipt."""

import threading
from functools import cache
from typing import Any, Protocol

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Transaction, event

from ...models.postgres.connections import is_read_only
from ...models.postgres.database import Database
from ...models.postgres.sessions import PsycopgExecutor
from ...models.postgres.statement import Executor
from ..errors import SetupError

# A coroutine's statement blocks the loop, and with it any other job there that holds the lock.
_LOCK_WAIT_ON_THE_LOOP = "SET LOCAL lock_timeout = '200ms'"


class BodyTransaction(Protocol):
    def session(self) -> Any:
        """For the body. Its `commit()` is only a savepoint."""

    def share_with_loop(self) -> bool:
        """A coroutine of the body's is about to start. True if lock waits are now cut short."""
        ...

    def finish_body(self) -> Executor:
        """Flushes what the body left unwritten, and returns where to write the receipt."""
        ...

    def commit(self) -> None: ...

    def close(self) -> bool:
        """Rolls back what is not committed, and never raises. False if the connection broke.

        One that has turned read-only counts as broken: the body was not at fault.
        """
        ...


class SessionTransaction:
    def __init__(self, database: Database) -> None:
        self._database = database
        with database.explained():
            self._connection = database.engine.connect()
            driver: Any = self._connection.connection.driver_connection
            try:
                # The application's code runs at the level that its database or role has.
                driver.isolation_level = None
                self._transaction = self._connection.begin()
            except BaseException:
                self._connection.invalidate()
                self._connection.close()
                raise
        self._driver = driver
        self._is_impatient = False
        self._session: Any = None
        self._ours_to_commit = False
        event.listen(self._connection, "commit", self._refuse_early_commit)

    def session(self) -> Any:
        if self._session is None:
            self._session = new_session(self._connection)
        return self._session

    def share_with_loop(self) -> bool:
        # The main thread is that of the prefork or solo pool, whose job has the loop to itself.
        if threading.current_thread() is not threading.main_thread():
            self._driver.execute(_LOCK_WAIT_ON_THE_LOOP)
            self._is_impatient = True
        return self._is_impatient

    def finish_body(self) -> Executor:
        if self._session is not None:
            end_session(self._session, self._transaction)
        if self._is_impatient and self._driver.pgconn.transaction_status == (
            TransactionStatus.INTRANS
        ):
            self._driver.execute("SET LOCAL lock_timeout TO DEFAULT")
        return PsycopgExecutor(self._driver, self._database.schema)

    def commit(self) -> None:
        self._ours_to_commit = True
        self._transaction.commit()

    def close(self) -> bool:
        try:
            if self._session is not None:
                self._session.reset()
            self._transaction.close()
            if self._driver.pgconn.transaction_status != TransactionStatus.IDLE:
                self._driver.rollback()
            if is_read_only(self._driver):
                self._connection.invalidate()
        except Exception:
            self._connection.invalidate()
        intact = not self._driver.closed
        self._connection.close()
        return intact

    def _refuse_early_commit(self, _connection: object) -> None:
        if not self._ours_to_commit:
            raise SetupError(
                "A transactional body commits with its receipt. "
                "Call commit() on the session, never on its connection."
            )


def new_session(connection: Connection) -> Any:
    return _body_session_class()(connection, join_transaction_mode="create_savepoint")


@cache
def _body_session_class() -> Any:
    from sqlalchemy.orm import Session

    class BodySession(Session):
        def close(self) -> None:
            """Closing would roll the body's writes back, and leave its receipt to commit alone."""

        def __exit__(self, kind: Any, *_: Any) -> None:
            if kind is not None:
                self.rollback()

    return BodySession


def end_session(session: Any, shared: Transaction) -> None:
    session.commit()
    if not shared.is_active:
        raise SetupError(
            "The body ended the transaction that it shares with its receipt. "
            "Call commit() and rollback() on the session, never on its connection."
        )
