"""Hooks into what Celery's `Request` does by itself when a task is revoked or cancelled."""

import logging
from typing import Any

from celery.exceptions import TaskRevokedError
from celery.worker import state
from celery.worker.request import Request

logger = logging.getLogger("onceproof")


class HookedRequest(Request):
    """Stores no outcome and sends no event for either. A subclass decides."""

    has_left_broker = False
    _on_ack: Any

    def leave_broker(self) -> None:
        """Acknowledges it now. Celery still takes it for unfinished work, which it may cancel."""
        self._on_ack(logger, self._connection_errors)
        self._on_ack = self._on_reject = _do_nothing
        self.has_left_broker = True

    def info(self, safe: bool = False) -> dict[str, Any]:
        return {**super().info(safe), "acknowledged": self.acknowledged or self.has_left_broker}

    def on_revoked(self, *, terminated: bool, signum: Any, expired: bool) -> None:
        raise NotImplementedError

    def on_cancelled(self) -> None:
        raise NotImplementedError

    def forget_termination(self) -> None:
        """Drops a `terminate` that came before the pool had accepted the task."""
        self._terminate_on_ack = None

    def show_args_as(self, text: str) -> None:
        self._argsrepr = text

    def show_kwargs_as(self, text: str) -> None:
        self._kwargsrepr = text

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self.on_revoked(terminated=terminated, signum=signum, expired=expired)

    def _announce_cancelled(self, *_args: Any, **_kwargs: Any) -> None:
        self.on_cancelled()


def _do_nothing(*_: Any) -> None:
    pass


def context_of(request: Any) -> Any:
    """The request as a task sees it, which is what backends and signals take."""
    return request._context


def never_execute(request: Any) -> None:
    """For a request that the consumer has received, and has yet to hand to the pool."""

    def drop(*_: Any, **__: Any) -> None:
        state.task_ready(request)
        request.acknowledge()
        raise TaskRevokedError(request.id)  # gives back its place in the pool

    request.execute_using_pool = drop


def decode_afresh(message: Any) -> None:
    message._decoded_cache = None
