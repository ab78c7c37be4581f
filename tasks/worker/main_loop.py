"""Whether the worker's event loop still turns. Our threads outlive one that hangs."""

import logging
from typing import Any

from celery.concurrency.solo import TaskPool as SoloPool

from ...jobs.outbox.losses import report_period

logger = logging.getLogger("onceproof")

# Looks are counted, not seconds, so a pause of the whole process is no hang.
_LOOKS = 10


class MainLoop:
    def __init__(self, worker: Any, ttl: float) -> None:
        self._worker = worker
        self._period = report_period(ttl)
        self._timer: Any = None
        self._connection: Any = None
        self._looks_since_turn = 0

    @property
    def hangs(self) -> bool:
        return self._looks_since_turn >= _LOOKS

    def watch(self, hub: Any) -> None:
        """Called for each new connection to the broker."""
        if issubclass(self._worker.pool_cls, SoloPool):  # its jobs run in that loop
            return
        if self._timer:
            self._timer.cancel()
        self._timer = hub.call_repeatedly(self._period, self._note_turn)
        self._connection = self._worker.consumer.connection
        self._note_turn()

    def look(self) -> None:
        """Once for each report. A worker that is connecting again has no loop to turn."""
        if self._connection is None or self._connection is not self._worker.consumer.connection:
            return
        self._looks_since_turn += 1
        if self._looks_since_turn == _LOOKS:
            logger.error(
                "This worker's main loop has stood still for about %.0f s, so the calls that it "
                "has not begun go to other workers. Look for a signal handler or a connection "
                "that blocks, or restart it.",
                _LOOKS * self._period,
            )

    def _note_turn(self) -> None:
        self._looks_since_turn = 0
