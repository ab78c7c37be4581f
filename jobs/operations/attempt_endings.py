"""How an attempt ended, in the one word that people are shown."""

from enum import StrEnum

from ...models.attempts import Noted
from ..base.tracebacks import format_traceback
from ..definitions.policy import Effect
from .endings import Ending, Failure


class AttemptEnding(StrEnum):
    SUCCEEDED = "succeeded"
    SUCCEEDED_LATE = "succeeded_late"  # after it had been given up
    RAISED = "raised"
    RETRY = "retry"
    NOT_APPLIED = "not_applied"  # also an answer of `reconcile`
    CONFLICT = "conflict"
    TIMED_OUT = "timed_out"
    LOST = "lost"
    NOT_BEGUN = "not_begun"  # it was claimed in a pack, and handed back
    SUSPENDED = "suspended"
    STUCK = "stuck"
    UNDONE = "undone"
    ERASED = "erased"  # without a receipt, and how is no longer known
    APPLIED = "applied"  # only `reconcile` gives these two
    CANNOT_TELL = "cannot_tell"


_WORDS = {
    Ending.NOT_APPLIED: AttemptEnding.NOT_APPLIED,
    Ending.REFUSED: AttemptEnding.NOT_APPLIED,
    Ending.RETRY: AttemptEnding.RETRY,
    Ending.ERROR: AttemptEnding.RAISED,
    Ending.LOST: AttemptEnding.LOST,
    Ending.CONFLICT: AttemptEnding.CONFLICT,
    Ending.SUSPENDED: AttemptEnding.SUSPENDED,
    Ending.STUCK: AttemptEnding.STUCK,
    Ending.UNDONE: AttemptEnding.UNDONE,
}
_TIME_LIMITS = ("celery", "billiard", "gevent", "eventlet")
_PAST_ITS_LIMIT = "it passed its time limit"


def noted(attempt: int, failure: Failure, effect: Effect | None = None) -> Noted:
    ending = AttemptEnding.TIMED_OUT if _has_timed_out(failure) else _WORDS[failure.ending]
    if ending is AttemptEnding.NOT_APPLIED and effect is Effect.STEPS:  # its other steps were
        ending = AttemptEnding.RAISED
    # What a workflow raised in the replay before its undoing belongs to an earlier attempt.
    error = None if ending is AttemptEnding.UNDONE else failure.error
    traceback = None if error is None else format_traceback(error)
    return Noted(attempt, ending.value, failure.text or None, traceback)


def _has_timed_out(failure: Failure) -> bool:
    kind = type(failure.error)
    if kind.__module__.partition(".")[0] in _TIME_LIMITS:
        return kind.__name__ in ("SoftTimeLimitExceeded", "TimeLimitExceeded", "Timeout")
    return failure.ending is Ending.LOST and _PAST_ITS_LIMIT in failure.text
