"""`track_started`, for attempts alone. A copy of a message would hide the result of the first."""

import logging
import os
from typing import Any
from weakref import WeakSet

from celery import signals, states

from ...jobs.base.text import describe
from ..patches.result_backend import filter_starts
from ..task import OnceTask

logger = logging.getLogger("onceproof")

_unclaimed: WeakSet[Any] = WeakSet()


@signals.task_prerun.connect(weak=False)
def _hold_back(task: Any, **_: Any) -> None:
    if isinstance(task, OnceTask) and task.track_started and not task.request.is_eager:
        _unclaimed.add(task.request)
        filter_starts(task.backend, lambda request: request is not None and request in _unclaimed)


def note_started(task: OnceTask, request: Any) -> None:
    if request not in _unclaimed:
        return
    _unclaimed.discard(request)
    where = {"pid": os.getpid(), "hostname": request.hostname}
    try:
        task.backend.store_result(request.id, where, states.STARTED, request=request)
    except Exception as error:  # it is only for watching, and the claim has been made
        logger.warning("STARTED was not stored for %s: %s", request.id, describe(error))
