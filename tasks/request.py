"""A guarded message in the worker's main process.

Celery would end a task by itself when it is revoked, runs out of time or loses its process, and
tell the caller that it failed. Only the operation's row knows what is true, so all of that is
passed on to the guard instead.
"""

import logging
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state
from celery.worker.request import Request

from ..jobs.operations.guard import new_token
from ..models.states import State
from . import visibility
from .names import NOTES_PROPERTY
from .once_task import onceproof_of

logger = logging.getLogger("onceproof")


class GuardedRequest(Request):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Made here, so that this process can speak for the attempt if its own cannot.
        self.token = new_token()
        self._is_lost = False
        self._notes = {
            "token": self.token,
            "content_type": self.content_type,
            "sends_events": visibility.sends_events(self),
        }
        if self._notes["sends_events"]:
            self._kwargsrepr = visibility.kwargs_with_key(self)
        # Among the properties, because anything else would show up in the task's headers.
        self.request_dict["properties"] = {
            **self.request_dict["properties"],
            NOTES_PROPERTY: self._notes,
        }

    def revoked(self) -> bool:
        if "withdrawn" not in self._notes:
            super().revoked()
        return False

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        if terminated:
            super()._announce_revoked(reason, terminated, signum, expired)
            self._report_lost("it was terminated")
        else:
            self._notes["withdrawn"] = str(State.EXPIRED if expired else State.CANCELLED)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        super()._announce_cancelled(*args, **kwargs)
        self._report_lost("its worker cancelled it")

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)
        else:
            self._hand_back(f"it passed its time limit of {timeout:g} s")

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> None:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if return_ok and not isinstance(error, WorkerLostError):
            super().on_failure(exc_info, send_failed_event, return_ok)
        elif isinstance(error, TimeLimitExceeded):
            self._hand_back("it passed its time limit")
        elif isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt):
            self._hand_back(f"its process died ({str(error).rstrip('.')})")
        else:
            super().on_failure(exc_info, send_failed_event, return_ok)

    def _hand_back(self, reason: str) -> None:
        state.task_ready(self)
        if not self._is_lost:
            logger.error("%s was cut off: %s.", self.humaninfo(), reason)
        self._report_lost(reason)
        # If it died before its claim, this message is the only trace of the call.
        self.reject(requeue=True)

    def _report_lost(self, reason: str) -> None:
        supervisor = onceproof_of(self.app)._runtime.supervisor
        if not self._is_lost and supervisor is not None:
            supervisor.report_death(self.token, self.worker_pid, reason)
        self._is_lost = True
