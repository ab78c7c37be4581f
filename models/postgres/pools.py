"""A process's two pools, which lend to each other when Postgres gives no new connection."""

import time
from contextlib import suppress

import psycopg
from sqlalchemy import Engine

from ...config.errors import Unavailable
from .connections import Connection, Server
from .engine import LendingPool, new_engine
from .pool import Pool

_ASK_AGAIN_AFTER = 1.0


class Pools:
    """They are apart so that slow bodies cannot starve receipts and heartbeats."""

    def __init__(self, server: Server, schema: str, size: int) -> None:
        self._server = server
        self._schema = schema
        self._ask_at = 0.0
        self._engine: Engine | None = None
        self.statements = Pool(server, schema, size, lambda: self._connect(self._transactions))
        self._transactions: LendingPool = LendingPool(lambda: self._connect(self.statements), size)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            has_role = bool(self._server.role)
            self._engine = new_engine(self._transactions, self._schema, has_role=has_role)
        return self._engine

    def close_one_idle(self) -> bool:
        connection = self._transactions.lend() or self.statements.lend()
        if connection:
            connection.close()
        return connection is not None

    def close(self) -> None:
        self.statements.close()
        self._transactions.close()

    def _connect(self, other: Pool | LendingPool) -> Connection:
        if time.monotonic() < self._ask_at and (borrowed := self._borrow(other)):
            return borrowed
        try:
            return self._server.connect()
        except Unavailable:
            self._ask_at = time.monotonic() + _ASK_AGAIN_AFTER
            if borrowed := self._borrow(other):
                return borrowed
            raise

    def _borrow(self, other: Pool | LendingPool) -> Connection | None:
        """The connection itself: if it were closed to make room, anyone could take its place."""
        while connection := other.lend():
            with suppress(psycopg.Error, Unavailable):
                self._server.reset(connection)
                return connection
            connection.close()
        return None
