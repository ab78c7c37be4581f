"""A guarded message in the worker's main process.

Celery would end a task by itself when it is revoked, runs out of time or loses its process, and
tell the caller that it failed. Only the operation's row knows what is true, so all of that is
passed on to the guard instead.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery import signals
from celery.exceptions import (
    Ignore,
    Reject,
    Terminated,
    TimeLimitExceeded,
    WorkerLostError,
    WorkerTerminate,
)
from celery.platforms import EX_FAILURE
from celery.worker import state

from ...jobs.base.text import describe
from ...jobs.liveness.leases import new_token
from ...jobs.liveness.recovery import CutOff
from ...models.outbox import Held
from ...models.states import State
from ..messages import tickets
from ..messages.envelope import KEY_HEADER, is_from_outbox
from ..messages.notes import PROPERTY, Notes
from ..patches.consumer import refund_rate_token
from ..patches.request import context_of
from . import announcements
from .masked_request import MaskedRequest
from .pool_watch import PoolWatch

logger = logging.getLogger("onceproof")


class GuardedRequest(MaskedRequest):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Made here, so that this process can speak for the attempt if its own cannot.
        self._pack_token: str | None = getattr(self.message, "pack_token", None)
        self.token = self._pack_token or new_token()
        self.has_left_broker = self._pack_token is not None
        self._tells_pace = self._pack_token is None  # a pack times its own members
        self.is_unentered: Callable[[], bool] = lambda: False  # a pack may know better
        self._accepted_on: int | None = None
        self._told_to_end: str | None = None
        self._is_handed_back = False
        self._notes: Notes = {
            "token": self.token,
            "content_type": self.content_type,
            "sends_events": announcements.sends_events(self),
        }
        if self._notes["sends_events"]:
            self.show_kwargs_as(announcements.kwargs_with_key(self))
        headers = self.request_dict
        headers["properties"] = {**headers["properties"], PROPERTY: self._notes}

    def held(self) -> list[Held]:
        """Empty for a message that the outbox does not have."""
        headers = self.request_dict
        if not is_from_outbox(headers):
            return []
        return [Held(str(headers[KEY_HEADER]), self.id, tickets.taken_at(headers))]

    def send_event(self, type: str, **fields: Any) -> None:  # noqa: A002 - Celery's name
        if self._pack_token and type == "task-started":  # this process learns of it later
            fields["timestamp"] = self.time_start
        super().send_event(type, **fields)

    def revoked(self) -> bool:
        if "withdrawn" not in self._notes:
            super().revoked()
        return False

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self._accepted_on = threading.get_ident()
        if self._runs_in_this_process:
            self.revoked()  # it may have waited long inside the pool, and shares our notes
        if "withdrawn" in self._notes:
            self.forget_termination()  # the guard is about to end it in good order
        pool_watch = self._pool_watch
        if pool_watch and pool_watch.may_acknowledge_early and is_from_outbox(self.request_dict):
            self.leave_broker()  # which would time a long job out, or deliver it again
        super().on_accepted(pid, time_accepted)

    def terminate(self, pool: Any, signal: Any = None) -> None:
        try:
            super().terminate(pool, signal)
        except NotImplementedError:
            logger.warning("This pool cannot end %s. It was asked to stop.", self.humaninfo())

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().cancel(*args, **kwargs)
        except NotImplementedError:
            # In the solo pool this is a cold shutdown's signal handler, and runs inside the body,
            # which would take the error for its own. Another thread can only be left to finish.
            if self._accepted_on == threading.get_ident():
                raise WorkerTerminate(EX_FAILURE) from None

    def on_revoked(self, *, terminated: bool, signum: Any, expired: bool) -> None:
        if not terminated:
            self._notes["withdrawn"] = str(State.EXPIRED if expired else State.CANCELLED)
            return
        # No REVOKED is stored: the effect may have been applied.
        self._told_to_end = "it was terminated"
        if pool_watch := self._pool_watch:
            pool_watch.report_revoked([self.id])
        how = {"terminated": True, "signum": signum, "expired": False}
        self.send_event("task-revoked", **how)
        signals.task_revoked.send(self.task, request=context_of(self), **how)

    def on_cancelled(self) -> None:
        self._told_to_end = "its worker cancelled it"
        self.send_event("task-cancelled")
        if not self._runs_in_this_process:  # a pool that is closing may report no death
            self._hand_back(self._told_to_end)

    def acknowledge(self) -> None:
        if self._told_to_end and self._runs_in_this_process:
            self._hand_back(self._told_to_end)  # Celery takes a killed greenlet for a success
            return
        if self._tells_pace and self.time_start and (pool_watch := self._pool_watch):
            pool_watch.paces.note(self.type, time.time() - self.time_start)
        self._acknowledge_now()

    def cut_off(self, reason: str) -> None:
        self._hand_back(self._told_to_end or reason)

    def reject(self, requeue: bool = False) -> None:
        self._let_go()
        super().reject(requeue)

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
        pool_watch = self._pool_watch
        if pool_watch and isinstance(error, Ignore):
            refund_rate_token(pool_watch.holdings.consumer, self.task.name)
            self._tells_pace = False
        if pool_watch and isinstance(error, Reject) and error.requeue:
            state.task_ready(self)
            pool_watch.report_rejected(self.held(), self._settle)
        elif return_ok or isinstance(error, Reject | MemoryError):
            super().on_failure(exc_info, send_failed_event, return_ok)
        elif isinstance(error, TimeLimitExceeded):
            self._hand_back("it passed its time limit")
        elif isinstance(error, WorkerLostError | Terminated | SystemExit | KeyboardInterrupt):
            self._hand_back(self._told_to_end or f"its process died ({str(error).rstrip('.')})")
        else:
            # Such as a result backend that is down. The operation may well have succeeded.
            self._hand_back(f"Celery could not answer it ({describe(error)})", has_unwound=True)

    @property
    def _pool_watch(self) -> PoolWatch | None:
        return PoolWatch.of(self.app)

    @property
    def _runs_in_this_process(self) -> bool:
        pool_watch = self._pool_watch
        return pool_watch is not None and not pool_watch.pool_has_processes

    def _hand_back(self, reason: str, *, has_unwound: bool = False) -> None:
        state.task_ready(self)
        if self._is_handed_back:
            return
        self._is_handed_back = True
        logger.error("%s was cut off: %s.", self.humaninfo(), reason)
        headers = self.request_dict
        cut_off = CutOff(
            self.token,
            reason,
            task_id=self.id,
            key=headers.get(KEY_HEADER) if is_from_outbox(headers) else None,
            is_redelivered=bool(self.delivery_info.get("redelivered")),
            is_member=self._pack_token is not None,
            is_unentered=self.is_unentered,
        )
        if pool_watch := self._pool_watch:
            pool_watch.report_cut_off(
                cut_off, None if has_unwound else self.worker_pid, self._settle
            )
        else:
            self._settle(False)

    def _acknowledge_now(self) -> None:
        self._let_go()
        super().acknowledge()

    def _let_go(self) -> None:
        if pool_watch := self._pool_watch:
            pool_watch.holdings.drop(self)

    def _settle(self, is_left_to_outbox: bool) -> None:
        """Only one of the two sends it again, or what follows it would be sent twice."""
        if is_left_to_outbox:
            self._acknowledge_now()
        elif self.has_left_broker and (pool_watch := self._pool_watch):
            pool_watch.report_rejected(self.held(), self._settle)
        else:
            self.reject(requeue=True)
