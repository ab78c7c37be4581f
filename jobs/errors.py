"""What callers catch, and what bodies raise.

Each error is rebuilt from its `args` by Celery's result backend, so `args` holds all its state.
"""

import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from kombu.exceptions import OperationalError

from ..config.errors import OnceproofError, SetupError, Unavailable

__all__ = [
    "Declined",
    "InvalidCall",
    "InvalidKey",
    "KeyConflict",
    "NotApplied",
    "NotFound",
    "OnceproofError",
    "OperationFailed",
    "OutboxUnavailable",
    "OutcomeUnknown",
    "SetupError",
    "StaleDecision",
    "Throttled",
    "Unavailable",
    "WrongArguments",
]

_USUAL_THROTTLE, _SHORTEST_THROTTLE, _LONGEST_THROTTLE = 10.0, 0.1, 3_600.0


class InvalidCall(OnceproofError, ValueError):
    """An argument is malformed or past a limit. Nothing was changed."""

    __module__ = "onceproof"


class InvalidKey(InvalidCall):
    """A key, or a key template, cannot identify one operation."""

    __module__ = "onceproof"


class WrongArguments(InvalidCall, TypeError):
    """The arguments do not fit the task's parameters."""

    __module__ = "onceproof"


class OutboxUnavailable(Unavailable, OperationalError):  # type: ignore[misc]
    """Postgres cannot take a `.delay()`. Whoever handles an absent broker handles this too."""

    __module__ = "onceproof"


class KeyConflict(OnceproofError):
    """The key is already in use for another call."""

    __module__ = "onceproof"


class OutcomeUnknown(OnceproofError):
    """The effect may or may not have been applied. Nothing runs it again until that is settled."""

    __module__ = "onceproof"


class OperationFailed(OnceproofError):
    """The operation ended without a receipt; `state` says how."""

    __module__ = "onceproof"

    def __init__(self, message: str, state: str = "failed") -> None:
        super().__init__(message, str(state))
        self.state = str(state)

    def __str__(self) -> str:
        return str(self.args[0])


class StaleDecision(OnceproofError):
    """What the decision was based on has changed since. Nothing was changed."""

    __module__ = "onceproof"


class NotFound(OnceproofError, LookupError):
    """Nothing has that key, name or token."""

    __module__ = "onceproof"


class NotApplied(OnceproofError):
    """Raised by a body or a `reconcile` that knows that nothing at all was applied."""

    __module__ = "onceproof"

    def __init__(
        self,
        reason: object = "",
        retry: bool = True,
        countdown: float | timedelta | str | None = None,
    ):
        if isinstance(countdown, timedelta):
            countdown = countdown.total_seconds()
        elif not isinstance(countdown, int | float | None):
            countdown = str(countdown)  # such as a header, or a Decimal
        super().__init__(str(reason), retry, countdown)
        self.reason = str(reason)
        self.retry = retry
        self.countdown = countdown

    def __str__(self) -> str:
        return self.reason


class Declined(NotApplied):
    """The provider has finally refused this idempotency key, which speaks for every attempt."""

    __module__ = "onceproof"

    def __init__(self, reason: object = "") -> None:
        super().__init__(reason, retry=False)
        self.args = (self.reason,)


class Throttled(NotApplied):
    """The provider asks for a pause. It spends no retry, and holds all that share the rate key."""

    __module__ = "onceproof"

    def __init__(self, retry_after: float | timedelta | datetime | str | bytes | None = None):
        self.retry_after = min(max(_seconds(retry_after), _SHORTEST_THROTTLE), _LONGEST_THROTTLE)
        super().__init__(f"asked to wait {self.retry_after:g} s", countdown=self.retry_after)
        self.args = (self.retry_after,)


def _seconds(given: object) -> float:
    """From a `Retry-After` header too, which has seconds or a date, if the provider obeys HTTP."""
    if isinstance(given, bytes):
        given = given.decode("latin-1")
    if isinstance(given, timedelta):
        return given.total_seconds()
    try:
        seconds = float(given)  # type: ignore[arg-type]
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        seconds = math.nan
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(given[:100]) if isinstance(given, str) else given
        if isinstance(moment, datetime):
            return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return _USUAL_THROTTLE if math.isnan(seconds) else seconds
