"""Every way in which an operation changes state. A trigger refuses any other."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, unique
from typing import Any

from .flow.held_messages import Obstruction
from .payload import Payload
from .states import State

_PENDING, _REVIEW, _RUNNING = State.PENDING, State.AWAITING_REVIEW, State.RUNNING
_UNKNOWN, _FAILED = State.OUTCOME_UNKNOWN, State.FAILED


@unique
class Transition(Enum):
    """Each is where it may start, and where it leads."""

    OPEN_REVIEW = (_PENDING,), _REVIEW
    CLOSE_REVIEW = (_REVIEW,), _PENDING
    CLAIM = (_PENDING,), _RUNNING
    SUCCEED = (_RUNNING,), State.SUCCEEDED
    SUCCEED_LATE = (_PENDING, _UNKNOWN, _FAILED), State.SUCCEEDED
    RETRY = (_RUNNING, _UNKNOWN), _PENDING
    FAIL = (_PENDING, _RUNNING, _UNKNOWN), _FAILED
    DOUBT = (_PENDING, _RUNNING), _UNKNOWN
    CONFIRM = (_UNKNOWN,), State.SUCCEEDED
    RUN_AGAIN = (_UNKNOWN, _FAILED), _PENDING
    CANCEL = (_PENDING, _REVIEW, _RUNNING), State.CANCELLED
    EXPIRE = (_PENDING, _REVIEW), State.EXPIRED
    DENY = (_REVIEW,), State.DENIED
    BEGIN_UNDOING = (_PENDING, _RUNNING), _PENDING
    ABORT = (_PENDING, _RUNNING, _UNKNOWN), State.ABORTED

    def __init__(self, sources: tuple[State, ...], target: State) -> None:
        self.sources = sources
        self.target = target


@dataclass(frozen=True)
class Move:
    """A transition, and what it writes. Fields left at None keep their value."""

    transition: Transition
    delay: float | None = None  # until it is due: for a retry, or for asking reconcile
    error: str | None = None
    result: Payload | None = None
    in_doubt: bool | None = None
    spends_retry: bool = False
    restores_retries: bool = False
    restarts_window: bool = False
    overrules: bool = False
    new_generation: bool = False
    waits_for: str | None = None
    signals: tuple[str, ...] = ()  # any of these ends the wait
    held_at: Obstruction | None = None  # where its message waits, in place of a time
    undoing: str | None = None
    keeps_steps: bool = False  # as they are: none is stopped, and none undone
    raised: str | None = None
    passes: bool = False
    data: Mapping[str, Any] = field(default_factory=dict)

    @property
    def state(self) -> State:
        return self.transition.target

    def noting(self, **data: Any) -> "Move":
        """With this in its event."""
        return replace(self, data=data)


# A claim and a plain success are statements of their own, in `transitions.py`.


def open_review() -> Move:
    return Move(Transition.OPEN_REVIEW)


def close_review() -> Move:
    return Move(Transition.CLOSE_REVIEW, 0.0)


def succeed(result: Payload) -> Move:
    return Move(Transition.SUCCEED, result=result, in_doubt=False)


def succeed_late(result: Payload) -> Move:
    """Its attempt had been given up, and no other has begun."""
    return Move(Transition.SUCCEED_LATE, result=result, in_doubt=False, data={"late": True})


def retry(delay: float, error: str, *, in_doubt: bool, spends_retry: bool = True) -> Move:
    return Move(Transition.RETRY, delay, error, in_doubt=in_doubt, spends_retry=spends_retry)


def suspend(delay: float, waits_for: str | None, signals: tuple[str, ...] = ()) -> Move:
    """Its attempt ends, with no retry spent and no doubt raised."""
    data = {"waits_for": waits_for} if waits_for else {}
    return Move(Transition.RETRY, delay, waits_for=waits_for, signals=signals, data=data)


def begin_undoing(reason: str) -> Move:
    return Move(Transition.BEGIN_UNDOING, 0.0, reason, undoing=reason, data={"undoing": True})


def abort(error: str | None) -> Move:
    return Move(Transition.ABORT, error=error, in_doubt=False)


def fail(error: str | None, *, in_doubt: bool | None = None) -> Move:
    return Move(Transition.FAIL, error=error, in_doubt=in_doubt)


def doubt(error: str | None, *, reconcile_in: float | None) -> Move:
    return Move(Transition.DOUBT, reconcile_in, error, in_doubt=True)


def confirm(result: Payload) -> Move:
    """A person or `reconcile` has found the effect."""
    return Move(Transition.CONFIRM, result=result, in_doubt=False)


def resume(*, overrules: bool = False) -> Move:
    """A parent goes on, to ask about its steps or because they are settled."""
    return Move(Transition.RUN_AGAIN, 0.0, overrules=overrules)


def run_unknown_again() -> Move:
    """A person accepts that the effect may repeat."""
    return Move(Transition.RUN_AGAIN, 0.0, restarts_window=True, overrules=True)


def run_failed_again(*, in_doubt: bool) -> Move:
    """A provider would replay its refusal under the old idempotency key.

    But only the old key protects an effect that may have been applied.
    """
    fresh = not in_doubt
    return Move(
        Transition.RUN_AGAIN, 0.0, overrules=True, new_generation=fresh, restarts_window=fresh
    )


def withdraw(wish: State, error: str | None) -> Move:
    """To `cancelled`, `expired` or `denied`."""
    choices = Transition.CANCEL, Transition.EXPIRE, Transition.DENY
    return Move(next(each for each in choices if each.target is wish), error=error)
