"""Heartbeats for the gevent pool, from a thread of the operating system.

Under gevent every other loop is a greenlet, and all stand still while any one call blocks.
Kombu's own wait for a broker that is down is such a call.
"""

from collections.abc import Callable

from gevent.monkey import get_original

from ...models.liveness import heartbeats
from ...models.postgres.database import Database
from ...models.postgres.pool import PooledConnection


class GeventHeartbeats:
    """Shares no lock or connection with the greenlets, so it logs nothing: they report outages."""

    def __init__(self, database: Database, ttl: float, tokens: Callable[[], list[str]]) -> None:
        self._database = database
        self._ttl = ttl
        self._tokens = tokens
        self._pooled: PooledConnection | None = None
        self._stopping = False

    def start(self) -> None:
        get_original("_thread", "start_new_thread")(self._run, ())

    def stop(self) -> None:
        self._stopping = True

    def _run(self) -> None:
        sleep = get_original("time", "sleep")
        while not self._stopping:
            try:
                self._beat()
            except Exception:
                self._disconnect()
            sleep(self._ttl / 4)
        self._disconnect()

    def _beat(self) -> None:
        if tokens := self._tokens():
            if self._pooled is None:
                database = self._database
                self._pooled = PooledConnection(database.server.connect(), database.schema)
            heartbeats.beat(self._pooled, tokens, self._ttl)

    def _disconnect(self) -> None:
        pooled, self._pooled = self._pooled, None
        if pooled:
            pooled.connection.close()
