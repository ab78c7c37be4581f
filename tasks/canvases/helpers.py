"""The guarded tasks that canvases need for themselves. Every app has them, so this stays light."""

import logging
from functools import partial
from typing import Any

from ...jobs.base.text import describe
from ...jobs.errors import NotApplied
from ..names import APP_ATTRIBUTE, ERRBACK_TASK, FAIL_TASK, REPLACEMENT_TASK, RESULT_TASK
from ..task import OnceTask

logger = logging.getLogger("onceproof")


def register(app: Any) -> None:
    if app.finalized:
        _define_tasks(app)
    else:
        app.on_after_finalize.connect(_define_tasks, weak=False)


def _define_tasks(sender: Any, **_: Any) -> None:
    task = partial(
        sender.task,
        base=type("CanvasTask", (OnceTask, sender.Task), {"abstract": True}),
        bind=True,
        shared=False,
        ignore_result=True,
        effect="idempotent",
        key_window=None,
        default_retry_delay=1,
        autoretry_for=(),
    )
    task(name=RESULT_TASK, max_retries=None)(_result)
    task(name=FAIL_TASK, max_retries=None)(_fail)
    task(name=ERRBACK_TASK, max_retries=2)(_errback)
    task(name=REPLACEMENT_TASK, max_retries=None)(_await_replacement)


def _result(_task: OnceTask, value: Any) -> Any:
    """Stands for a chord's member, or a replacement, that has no receipt."""
    return value


def _fail(task: OnceTask, casualties: Any, error: Any, culprit: str | None) -> Any:
    """Tells the callers and errbacks of tasks that will not run."""
    try:
        return getattr(task.app, APP_ATTRIBUTE).runtime.reports.report(casualties, error, culprit)
    except Exception as cause:  # the result backend's, or Postgres's
        raise NotApplied(describe(cause), countdown=min(2**task.request.retries, 60)) from cause


def _errback(task: OnceTask, request: Any, error: Any, traceback: Any, errback: Any) -> None:
    """Calls a plain errback of three arguments, which no message of its own could carry."""
    try:
        task.app.signature(errback)(request, error, traceback)
    except Exception:
        logger.exception("The errback %s raised.", errback["task"])


def _await_replacement(task: OnceTask, key: str) -> None:
    """Stands in a group for the replacement of that operation, and ends as it does."""
    getattr(task.app, APP_ATTRIBUTE).runtime.replaced_members.check(key)
