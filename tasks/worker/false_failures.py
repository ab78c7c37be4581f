"""Keeps Celery from calling an operation failed because its answer could not be sent.

When the result backend fails after the body, Celery stores that error as the task's
outcome, calls its errbacks and fails its chord. The outbox sends the true answer a moment later.
"""

from typing import Any
from weakref import WeakKeyDictionary

from kombu.exceptions import EncodeError

from ...jobs.execution.delivery import Answer, Verb

# Celery reports after its last signal, so an entry lasts as long as its request does.
_may_fail: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def expect(request: Any, answer: Answer) -> None:
    # Else nothing would answer again, and an error is better than silence.
    if answer.in_outbox or answer.verb in (Verb.RETRY, Verb.PARK):
        _may_fail[request] = answer.verb is Verb.RAISE


def is_the_answer(request: Any, error: BaseException) -> bool:
    if request is None or request not in _may_fail:
        return True
    may_fail, _may_fail[request] = _may_fail[request], False
    return may_fail or isinstance(error, EncodeError)
