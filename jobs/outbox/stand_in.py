"""A sender publishes by itself while no worker lives, so that an autoscaler sees the work."""

import logging
import threading
import time
from collections.abc import Callable, Collection

from ...models.liveness import holders
from ...models.postgres.database import Database
from ..base.text import describe
from ..errors import Unavailable
from .relay import Relay

logger = logging.getLogger("onceproof")

_TRUSTED_FOR = 1.0
_REST_AFTER_AN_ERROR = 10.0


class StandIn:
    """Belongs to one process."""

    def __init__(self, database: Database, new_relay: Callable[[], Relay]) -> None:
        self._database = database
        self._new_relay = new_relay
        self._relay: Relay | None = None
        self._lock = threading.Lock()
        self._is_needed = False
        self._look_at = 0.0

    def publish_if_no_worker(self, queues: Collection[str | None] = ()) -> None:
        """Never fails: the calls, for these queues, are in Postgres for the first worker."""
        if not self._is_needed and time.monotonic() < self._look_at:
            return
        with self._lock:
            try:
                if is_looking := time.monotonic() >= self._look_at:
                    self._is_needed = not holders.is_any_alive(self._database)
                    self._look_at = time.monotonic() + _TRUSTED_FOR
                if self._is_needed:
                    self._relay = self._relay or self._new_relay()
                    if is_looking:  # or each new sender would add a window of its own
                        self._relay.allow_for_other_relays()
                    if not (queues and self._relay.has_no_room_in(queues)):
                        self._relay.run_once()
            except Exception as error:
                self._is_needed, self._look_at = False, time.monotonic() + _REST_AFTER_AN_ERROR
                level = logging.INFO if isinstance(error, Unavailable) else logging.WARNING
                logger.log(level, "A call waits in Postgres for a worker: %s", describe(error))

    def close(self) -> None:
        if self._relay:
            self._relay.close()
