"""Where an operation goes when an attempt does not return. Pure rules, with no I/O."""

import random
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from typing import Any

from ...models import moves
from ...models.flow.held_messages import Obstruction
from ...models.moves import Move
from ...models.operations import Record, Role
from ...models.states import State
from ..base.text import describe
from ..coroutines.scope import Interrupted
from ..definitions.options import NO_END, as_delay
from ..definitions.policy import Effect, Policy
from ..errors import Declined, NotApplied, Throttled

CELERY_RETRY_DELAY = 180.0
ASK_FOR = 3600.0
_CONFLICTS = ("40001", "40P01", "25006")
_LOCK_TIMEOUT = "55P03"
_DEEPEST_CAUSE = 20
# Conflicts spend no retry, until there have been so many attempts that they are no accident.
_FREE_ATTEMPTS = 100
# Beyond `max_retries`: undoing goes on through crashes, but not through a body that always dies.
_CRASHES_WHILE_UNDOING = 10


class Ending(Enum):
    NOT_APPLIED = "not_applied"
    REFUSED = "refused"  # not applied, and not worth another try
    RETRY = "retry"
    ERROR = "error"
    LOST = "lost"
    CONFLICT = "conflict"  # Postgres rolled its transaction back, and would take it later
    SUSPENDED = "suspended"
    STUCK = "stuck"  # its code no longer fits its steps
    UNDONE = "undone"


_BY_GRAVITY = (
    Ending.ERROR,
    Ending.REFUSED,
    Ending.LOST,
    Ending.RETRY,
    Ending.NOT_APPLIED,
    Ending.CONFLICT,
)


class RetryRequested(Exception):
    """A body has called Celery's `retry()`, which has checked `max_retries` already."""

    def __init__(self, cause: BaseException | None, countdown: float, message: Any = None) -> None:
        super().__init__("the task asked to be retried")
        self.cause = cause
        self.countdown = countdown
        self.message = message  # replaces the stored one, if the retry changes its options


class Requeued(RetryRequested):
    """A body has raised Celery's `Reject(requeue=True)`, which counts as no retry."""


class NotStarted(Exception):
    """A hook has raised before the body began, so this attempt has applied nothing."""

    def __init__(self, cause: Exception) -> None:
        super().__init__("the task did not start")
        self.cause = cause


@dataclass(frozen=True)
class Suspension:
    reason: str | None = None  # None if it goes on at once, unless Postgres knows better
    until: datetime | None = None
    signals: tuple[str, ...] = ()
    held_at: Obstruction | None = None
    is_wait: bool = False  # a sleep or a signal, after which its retries are whole again


@dataclass(frozen=True)
class Failure:
    ending: Ending
    text: str
    error: BaseException | None = None
    countdown: float | None = None
    within_max_retries: bool = False
    spends_retry: bool = True
    suspension: Suspension = Suspension()
    keeps_steps: bool = False  # if this ends it, nothing is undone
    throttle: float | None = None  # for how long the provider wants no call
    is_declined: bool = False


def lost(reason: str) -> Failure:
    return Failure(Ending.LOST, f"The attempt was lost: {reason}.")


def classify(error: BaseException, not_applied_on: tuple[type[BaseException], ...]) -> Failure:
    if isinstance(error, NotStarted):
        failure = classify(error.cause, not_applied_on)
        is_retried = failure.ending in (Ending.RETRY, Ending.NOT_APPLIED)
        return replace(failure, ending=Ending.NOT_APPLIED if is_retried else Ending.REFUSED)
    if isinstance(error, Requeued):
        failure = classify(RetryRequested(error.cause, error.countdown), not_applied_on)
        return replace(failure, spends_retry=False)
    if isinstance(error, RetryRequested):
        cause = classify(error.cause, not_applied_on) if error.cause else None
        if cause is None or cause.ending is Ending.ERROR:
            return Failure(
                Ending.RETRY, describe(error.cause or error), error.cause, error.countdown, True
            )
        # `autoretry_for` also catches errors that prove that nothing was applied.
        countdown: float | None = error.countdown if cause.countdown is None else cause.countdown
        return replace(cause, countdown=countdown, within_max_retries=True)
    if isinstance(error, Interrupted):
        return replace(lost(str(error)), error=error)
    if _is_another_tasks(error):
        return Failure(Ending.ERROR, describe(error), error)
    if isinstance(error, NotApplied):
        ending = Ending.NOT_APPLIED if error.retry else Ending.REFUSED
        failure = Failure(ending, describe(error), error, as_delay(error.countdown))
        if isinstance(error, Throttled) and error.retry:
            return replace(failure, throttle=error.retry_after)
        return replace(failure, is_declined=isinstance(error, Declined))
    if not isinstance(error, Exception):  # a shutdown, or a time limit under gevent
        return replace(lost(describe(error)), error=error)
    ending = Ending.NOT_APPLIED if isinstance(error, not_applied_on) else Ending.ERROR
    return Failure(ending, describe(error), error)


def gravest(failures: Iterable[Failure]) -> Failure:
    """Of steps that failed side by side. The body runs again only if each of them allows it."""
    return min(failures, key=lambda failure: _BY_GRAVITY.index(failure.ending))


def conflict(error: BaseException | None, *, is_impatient: bool = False) -> Failure | None:
    """For a transactional body that met a serialisation failure, a deadlock or a standby.

    An impatient one was given a short `lock_timeout` by the guard.
    """
    codes = (*_CONFLICTS, _LOCK_TIMEOUT) if is_impatient else _CONFLICTS
    cause, depth = error, 0
    while cause is not None and (depth := depth + 1) < _DEEPEST_CAUSE:
        if (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)) in codes:
            return Failure(Ending.CONFLICT, describe(cause), error)
        cause = cause.__cause__ or cause.__context__
    return None


def _is_another_tasks(error: BaseException) -> bool:
    """Whether `.get()` raised it again. It says nothing about the body that was waiting."""
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, Exception) and any(
        frame.f_globals.get("__name__") == "celery.result" for frame, _ in frames
    )


def is_ambiguous(policy: Policy, ending: Ending) -> bool:
    return ending in (Ending.RETRY, Ending.ERROR, Ending.LOST) and (
        policy.effect is not Effect.TRANSACTIONAL
    )


def after_attempt(record: Record, policy: Policy, failure: Failure) -> Move:
    if record.undoing is not None:
        return _while_undoing(record, policy, failure)
    ambiguous = is_ambiguous(policy, failure.ending)
    in_doubt = (record.in_doubt or ambiguous) and not failure.is_declined
    if ambiguous and policy.effect is Effect.AT_MOST_ONCE:
        return unknown(policy, failure.text)
    if record.cancel_requested:
        doubted = record._replace(in_doubt=in_doubt)
        return withdrawn(doubted, policy, State.CANCELLED, failure.text or None)
    if failure.ending is Ending.SUSPENDED:
        return _suspended(record, failure.suspension)
    if is_free(record, failure):
        return _for_free(record, failure)
    if failure.ending in (Ending.REFUSED, Ending.ERROR, Ending.STUCK) or not (
        _has_retries(record, policy) or failure.within_max_retries
    ):
        return replace(stopped(in_doubt, policy, failure.text), keeps_steps=failure.keeps_steps)
    return _retried(record, policy, failure, in_doubt)


def is_free(record: Record, failure: Failure) -> bool:
    """Whether it is tried again with no retry spent."""
    if failure.ending is Ending.NOT_APPLIED:
        return failure.throttle is not None
    return failure.ending is Ending.CONFLICT and record.attempt < _FREE_ATTEMPTS


def _for_free(record: Record, failure: Failure) -> Move:
    # After a conflict at random, or those that have met would meet again.
    pause = failure.throttle or random.uniform(0, min(0.02 * 2**record.attempt, 5.0))
    move = moves.retry(pause, failure.text, in_doubt=record.in_doubt, spends_retry=False)
    return replace(move, restarts_window=not record.in_doubt)


def _has_retries(record: Record, policy: Policy, more: int = 0) -> bool:
    return policy.max_retries is None or record.retries < policy.max_retries + more


def _suspended(record: Record, suspension: Suspension) -> Move:
    reason, until = suspension.reason, suspension.until
    if reason is None:
        return moves.suspend(0.0, None)
    if suspension.held_at:
        return replace(moves.suspend(0.0, reason), held_at=suspension.held_at)
    delay = NO_END if until is None else max(0.0, (until - record.now).total_seconds())
    move = moves.suspend(delay, reason, suspension.signals)
    return replace(move, restores_retries=suspension.is_wait)


def _while_undoing(record: Record, policy: Policy, failure: Failure) -> Move:
    if failure.ending is Ending.UNDONE:
        return moves.abort(record.undoing)
    if failure.ending is Ending.SUSPENDED:
        return _suspended(record, failure.suspension)
    if failure.ending is not Ending.STUCK and _has_retries(record, policy, _CRASHES_WHILE_UNDOING):
        return moves.retry(0.0, failure.text, in_doubt=record.in_doubt)
    return moves.doubt(f"Its undoing cannot go on. {failure.text}", reconcile_in=None)


def _retried(record: Record, policy: Policy, failure: Failure, in_doubt: bool) -> Move:
    delay = failure.countdown
    if delay is None:
        # A lost attempt has already waited for the sweeper.
        usual = 0.0 if failure.ending in (Ending.LOST, Ending.CONFLICT) else CELERY_RETRY_DELAY
        delay = policy.delay_before_retry(record.retries, usual)
    return moves.retry(delay, failure.text, in_doubt=in_doubt, spends_retry=failure.spends_retry)


def after_step(record: Record, policy: Policy, failure: Failure) -> Move:
    """One that is safe to repeat and has no retries of its own stays pending, for its parent's."""
    ambiguous = is_ambiguous(policy, failure.ending)
    in_doubt = (record.in_doubt or ambiguous) and not failure.is_declined
    if ambiguous and policy.effect is Effect.AT_MOST_ONCE:
        return unknown(policy, failure.text)
    if failure.ending is Ending.REFUSED:
        return stopped(in_doubt, policy, failure.text)
    if is_free(record, failure):
        return _for_free(record, failure)
    was_cut_off = not isinstance(failure.error, Exception)
    if policy.retries_itself and not was_cut_off:
        if failure.ending is not Ending.ERROR and _has_retries(record, policy):
            return _retried(record, policy, failure, in_doubt)
        if failure.ending is not Ending.ERROR or record.role == Role.UNDO:
            return stopped(in_doubt, policy, failure.text)
    return moves.retry(0.0, failure.text, in_doubt=in_doubt, spends_retry=False)


def unknown(policy: Policy, error: str | None) -> Move:
    return moves.doubt(error, reconcile_in=0.0 if policy.reconciles else None)


def stopped(in_doubt: bool, policy: Policy, error: str | None) -> Move:
    # `failed` means safe to run again, which ends when the provider forgets the key.
    if in_doubt and policy.effect is Effect.IDEMPOTENT and policy.key_window is not None:
        return unknown(policy, error)
    return moves.fail(error, in_doubt=in_doubt)


def withdrawn(record: Record, policy: Policy, wish: State, error: str | None = None) -> Move:
    """`cancelled` and `expired` promise that nothing was applied, and cannot be taken back."""
    is_denied_midway = wish is State.DENIED and record.state is not State.AWAITING_REVIEW
    if policy.effect is Effect.STEPS and (
        record.in_doubt or record.maybe_applied or is_denied_midway
    ):
        return aborted(wish, error)  # its steps say what was applied
    if record.in_doubt:
        return unknown(policy, error or f"It was {wish} after an attempt that may have applied it.")
    if record.maybe_applied:
        return moves.fail(error or f"It was {wish} before it could run again.")
    return moves.withdraw(wish, error)


def aborted(wish: State, error: str | None) -> Move:
    return moves.abort(f"It was {wish}" + (f": {error}" if error else "."))


def unsafe_to_repeat(record: Record, stored: Policy, policy: Policy) -> str | None:
    """Why a pending operation must not be claimed after all."""
    has_gone_part_of_the_way = record.waits_for is not None or record.undoing is not None
    if not (record.in_doubt or has_gone_part_of_the_way) or record.window_from is None:
        return None
    if policy.effect is not stored.effect:
        return f"Its effect changed from {stored.effect} to {policy.effect} between attempts."
    window = policy.key_window if policy.effect is Effect.IDEMPOTENT and record.in_doubt else None
    if window is not None and (record.now - record.window_from).total_seconds() >= window:
        return f"Its key_window of {window:g} s ended before it could be tried again."
    return None


def seconds_unknown(record: Record) -> float:
    return (record.now - (record.unknown_since or record.now)).total_seconds()


def after_not_applied(record: Record, policy: Policy, failure: Failure) -> Move | None:
    """Reconcile's "not applied", or None while a request may still be on its way."""
    if seconds_unknown(record) < policy.settle_time:
        return None
    if failure.countdown is None:
        failure = replace(failure, countdown=policy.delay_before_retry(record.retries, 0.0))
    move = after_attempt(record._replace(in_doubt=False), policy, failure)
    return replace(move, in_doubt=False, restarts_window=True, data={"by": "reconcile"})


def delay_before_asking_again(record: Record, policy: Policy) -> float | None:
    overtime = seconds_unknown(record) - policy.settle_time
    if overtime < 0:
        return -overtime
    return None if overtime >= ASK_FOR else min(max(1.0, overtime), 300.0, ASK_FOR - overtime)
