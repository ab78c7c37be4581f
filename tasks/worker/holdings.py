"""The outbox's messages that this worker has received, and has yet to acknowledge."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from celery.worker import state

from ...jobs.base.text import describe
from ...jobs.outbox.holder import Holder
from ...models.outbox import Held
from ...models.postgres.database import Database
from ..messages import tickets
from ..messages.envelope import TICKET_HEADER
from ..patches.channel import acknowledge_now
from .main_loop import MainLoop

logger = logging.getLogger("onceproof")

_MOST_UNREAD = 10_000


class Holdings:
    def __init__(self, database: Database, worker: Any, ttl: float) -> None:
        self.holder = Holder(database, worker.hostname, ttl, self._held)
        self.main_loop = MainLoop(worker, ttl)
        self._worker = worker
        # Each with the connection that brought it. Celery forgets those of one that has broken.
        self._requests: dict[Any, Any] = {}
        self._unread_tickets: deque[object] = deque(maxlen=_MOST_UNREAD)

    @property
    def consumer(self) -> Any:
        return self._worker.consumer

    def note_arrival(self, headers: Mapping[str, Any]) -> None:
        self._unread_tickets.append(headers.get(TICKET_HEADER))

    def report(self) -> float:
        self.main_loop.look()
        while self._unread_tickets:
            if ticket := tickets.read(self._unread_tickets.popleft()):
                self.holder.note_arrival(ticket)
        return self.holder.run_once()

    def take(self, request: Any) -> None:
        """A request or a pack, whose `held()` names its messages."""
        self._requests[request] = self.consumer.connection

    def drop(self, request: Any) -> None:
        self._requests.pop(request, None)

    def hand_back_unbegun(self) -> None:
        """Once the consumer has stopped. Celery would keep them until the last job had ended."""
        waiting = [each for each in self._requests.copy() if each not in state.active_requests]
        ours = [message for each in waiting if acknowledge_now(each) for message in each.held()]
        try:
            self.holder.hand_back(ours)
            self.holder.leave()
        except Exception as error:
            logger.warning(
                "What this worker has not begun is sent again later: %s", describe(error)
            )

    def _held(self) -> Iterator[Held]:
        if self.main_loop.hangs:
            return
        current = self.consumer.connection
        for request, connection in self._requests.copy().items():
            if connection is current or request in state.active_requests:
                yield from request.held()
            elif current is not None:  # else it is stopping, or has yet to connect again
                self.drop(request)
