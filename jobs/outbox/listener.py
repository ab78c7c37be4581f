"""Waiting for Postgres to say that something is due."""

import selectors
import time
from collections.abc import Callable
from contextlib import suppress

import psycopg

from ...models.postgres.connections import Connection, Server
from ..errors import Unavailable

_RECONNECT_AFTER = 1.0
_ASK_FOR_THE_LEAD_AFTER = 1.0
_TAKE_THE_LEAD = "SELECT pg_try_advisory_lock(hashtextextended('onceproof relay ' || %s, 0))"


class Listener:
    """A notification is only a hint to look now, so a missed one delays and never loses."""

    def __init__(self, server: Server, channel: str) -> None:
        self._server = server
        self._channel = channel
        self._connection: Connection | None = None
        self._selector: selectors.BaseSelector | None = None
        self._connect_at = self._ask_at = 0.0
        self._leads = False
        self.on_joins: Callable[[], None] = lambda: None

    @property
    def is_listening(self) -> bool:
        return self._connection is not None

    def follows(self) -> bool:
        """Whether another listener has the lead, which lasts as long as its connection."""
        if self._connection and not self._leads and time.monotonic() >= self._ask_at:
            self._ask_at = time.monotonic() + _ASK_FOR_THE_LEAD_AFTER
            try:
                [(self._leads,)] = self._connection.execute(_TAKE_THE_LEAD, [self._channel])
            except psycopg.Error:
                self.close()
        return self.is_listening and not self._leads

    def wait(self, timeout: float) -> bool:
        """Whether there is reason to look at once."""
        if self._connection is None and self._connect():
            return True  # for whatever was announced while nobody listened
        if self._connection is None or self._selector is None:
            time.sleep(timeout)
            return False
        try:
            if not self._selector.select(timeout):
                return False
            self._connection.pgconn.consume_input()
            while notice := self._connection.pgconn.notifies():
                self._heard(notice.extra.decode(errors="replace"))
        except (psycopg.Error, OSError):
            self.close()
        return True

    def close(self) -> None:
        if self._selector:
            self._selector.close()
        if self._connection:
            self._connection.close()
        self._connection = self._selector = None
        self._leads = False

    def _heard(self, payload: str) -> None:
        if payload == "joins":
            self.on_joins()

    def _connect(self) -> bool:
        if time.monotonic() < self._connect_at:
            return False
        self._connect_at = time.monotonic() + _RECONNECT_AFTER
        with suppress(Unavailable, psycopg.Error):
            self._connection = self._server.connect()
            if self._connection.is_pooled:
                self._connect_at = float("inf")  # a pooler does not pass notifications on
            else:
                self._connection.add_notify_handler(lambda notice: self._heard(notice.payload))
                self._connection.execute(f'LISTEN "{self._channel}"')
                self._selector = selectors.DefaultSelector()
                self._selector.register(self._connection.fileno(), selectors.EVENT_READ)
                return True
        self.close()
        return False
