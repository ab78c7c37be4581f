"""Tells Celery's signals, and Sentry, of errors that the guard keeps from Celery.

Only the signal is sent: no result is stored, and no errback or hook is called.
"""

import sys
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals

from ...jobs.execution.reporting import Absorbed
from ..task import running_bodies


def announce(app: Any, absorbed: Absorbed) -> None:
    record, error, is_retried = absorbed
    task = app.tasks.get(record.task)
    if task is None:
        return
    # A step may run on a thread for which Celery has no request.
    request = next((it for its, it, _ in reversed(running_bodies()) if its is task), task.request)
    if request.called_directly:  # for which Celery sends no signal either
        return
    frames = error.__traceback__
    told = {
        "sender": task,
        "einfo": ExceptionInfo((type(error), error, frames)) if frames else None,
        "absorbed": record.key,
    }
    if is_retried:
        signals.task_retry.send(request=request, reason=error, **told)
    else:
        call = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
        signals.task_failure.send(exception=error, traceback=frames, **call, **told)
        # Sentry listens to no signal, and from version 3 on to no logger unless it is asked to.
        # Where it has had this error from the log, it drops the repeat.
        if (sentry := sys.modules.get("sentry_sdk")) and not isinstance(error, tuple(task.throws)):
            sentry.capture_exception(error)
