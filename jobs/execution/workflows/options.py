"""Checking what a body asks of `step()`, `sleep()` and `wait_for()`, before any of it begins."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from ...definitions.keys import valid_key
from ...definitions.options import LONGEST_WAIT, Options, is_duration, yields
from ...definitions.parameters import signature_of
from ...definitions.policy import Effect, Policy
from ...definitions.rates import Rate
from ...errors import InvalidCall, SetupError
from ...liveness.witnesses import Witnesses
from ..attempt import Body

_DELAYS = ("default_retry_delay", "retry_backoff", "retry_backoff_max", "retry_jitter")
_RETRYING = ("autoretry_for", "max_retries", *_DELAYS)
_OF_ITS_EFFECT = ("effect", "reconcile", "not_applied_on", "settle_time", "key_window")
_OPTIONS = (*_OF_ITS_EFFECT, *_RETRYING, "rate", "rate_key", "undo", "was", "added")
_PLAIN = (Effect.AT_MOST_ONCE, Effect.IDEMPOTENT, Effect.TRANSACTIONAL)

ErrorTypes = tuple[type[BaseException], ...]


class Surroundings(NamedTuple):
    task: str
    rate_key: Callable[[], str]  # the workflow's own
    witnesses: Witnesses


class Step(NamedTuple):
    function: Body
    policy: Policy
    not_applied_on: ErrorTypes
    autoretry_for: ErrorTypes
    reconcile: Body
    rate: Rate | None
    rate_key: str | None
    undo: Callable[..., Any] | None = None
    was: tuple[str, ...] = ()
    is_added: bool = False

    def as_undo(self, function: Body) -> "Step":
        """No body is there to see its errors, so it always has retries of its own."""
        policy = replace(self.policy, reconciles=False, retries_itself=True)
        return self._replace(function=function, policy=policy, reconcile=_cannot_tell, undo=None)


def step_of(
    key: str, function: Body, given: Mapping[str, Any], parent: Policy, not_applied_on: ErrorTypes
) -> Step:
    if unknown := sorted(given.keys() - _OPTIONS):
        raise SetupError(f"step() has no option {unknown[0]!r}. It has: {', '.join(_OPTIONS)}.")
    if not callable(function) or yields(function) or _takes_nothing(function):
        raise SetupError(f"The step {key!r} needs a function that takes the step, with no `yield`.")
    if given.get("effect") == Effect.STEPS:
        raise SetupError(f"The step {key!r} cannot have steps of its own.")
    if (
        given.keys() <= {"effect"}
        and (effect := given.get("effect", Effect.AT_MOST_ONCE)) in _PLAIN
    ):
        policy = _plain_policy(effect, parent.max_retries)
        return Step(function, policy, not_applied_on, (), _cannot_tell, None, None)
    options = Options(f"The step {key!r}", {"max_retries": parent.max_retries, **given})
    if not isinstance(given.get("added", False), bool):
        raise options.refuse("added", "True or False")
    return Step(
        function,
        _policy(options, given, parent),
        options.error_types("not_applied_on") + not_applied_on,
        options.error_types("autoretry_for") if given.get("autoretry_for") else (),
        _taking_the_step(options.function("reconcile")),
        options.rate(),
        None if options["rate_key"] is None else valid_key(options["rate_key"]),
        _undo(options),
        tuple(sorted(options.names("was"))) if given.get("was") else (),
        given.get("added", False),
    )


def end_of(what: str, given: object) -> float | datetime:
    """Seconds from now, or a moment. A moment that has passed is no wait."""
    if isinstance(given, datetime):
        if given.utcoffset() is None:
            raise InvalidCall(f"{what} got a datetime with no time zone. Give it a `tzinfo`.")
        if (given - datetime.now(given.tzinfo)).total_seconds() <= LONGEST_WAIT:
            return given
    seconds: Any = given.total_seconds() if isinstance(given, timedelta) else given
    if not is_duration(seconds):
        raise InvalidCall(
            f"{what} must last from 0 seconds to 100 years, given as a number, a timedelta or a "
            f"datetime; not {given!r}."
        )
    return float(seconds)


def _takes_nothing(function: Body) -> bool:
    """Its `TypeError` would leave the step unknown."""
    code = function.__code__ if inspect.isfunction(function) else None
    return code is not None and not (code.co_argcount or code.co_flags & inspect.CO_VARARGS)


@lru_cache(maxsize=64)
def _plain_policy(effect: str, max_retries: int | None) -> Policy:
    """Most steps have no other option, and a replay meets each of them again."""
    return Policy(Effect(effect), max_retries=max_retries)


def _policy(options: Options, given: Mapping[str, Any], parent: Policy) -> Policy:
    policy = options.policy()
    if given.keys().isdisjoint(_RETRYING) and options["undo"] is None:
        return policy
    if given.keys().isdisjoint(_DELAYS):
        policy = replace(
            policy,
            retry_delay=parent.retry_delay,
            backoff=parent.backoff,
            backoff_max=parent.backoff_max,
            jitter=parent.jitter,
        )
    return replace(policy, retries_itself=not given.keys().isdisjoint(_RETRYING))


def _undo(options: Options) -> Callable[..., Any] | None:
    """Checked now, since by the time of its call the step has been applied."""
    undo = options.function("undo")
    if undo is not None:
        try:
            signature_of(undo).bind(None, None)
        except TypeError:
            raise options.refuse("undo", "a function of the step and its result") from None
    return undo


def _taking_the_step(reconcile: Callable[..., Any] | None) -> Body:
    """A step has no arguments, so its `reconcile` takes the step, or nothing."""
    if reconcile is None:
        return _cannot_tell
    if not signature_of(reconcile).parameters:
        return lambda _: reconcile()
    return reconcile


def _cannot_tell(_step: object) -> None:
    return None
