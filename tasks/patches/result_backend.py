"""Keeps Celery from calling an operation failed because its answer could not be sent.

When the result backend or the broker fails after the body, Celery stores that error as the task's
outcome, calls its errbacks and fails its chord. The outbox sends the true answer a moment later.
"""

from functools import partial
from typing import Any

from kombu.exceptions import EncodeError

from ...jobs.operations.delivery import Answer, Verb


def prevent(backend: Any, request: Any, answer: Answer) -> None:
    if not (answer.in_outbox or answer.verb in (Verb.RETRY, Verb.PARK)):
        return  # nothing would answer again, and an error is better than silence
    request._onceproof_may_fail = answer.verb is Verb.RAISE
    # Celery has no hook between the error and its report.
    if "mark_as_failure" not in vars(backend):
        backend.mark_as_failure = partial(_only_the_answer, backend.mark_as_failure)


def _only_the_answer(mark: Any, task_id: str, exc: Exception, *args: Any, **kwargs: Any) -> None:
    request = kwargs.get("request")
    may_fail = getattr(request, "_onceproof_may_fail", None)
    if request is not None and may_fail:
        request._onceproof_may_fail = False
    if may_fail is not False or isinstance(exc, EncodeError):
        mark(task_id, exc, *args, **kwargs)
