"""What callers catch, and what bodies raise.

Each error is rebuilt from its `args` by Celery's result backend, so `args` holds all its state.
"""

from datetime import timedelta

from kombu.exceptions import OperationalError

from ..config.errors import OnceproofError, SetupError, Unavailable

__all__ = [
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
    "Unavailable",
    "WrongArguments",
]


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
