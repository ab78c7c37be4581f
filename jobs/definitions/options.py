"""Checking a task's or a step's options, when it is defined."""

import inspect
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from ..errors import SetupError
from . import rates
from .policy import DEFAULT_BREAKER, DEFAULT_KEY_WINDOW, DEFAULT_SETTLE_TIME, Effect, Policy

DEFAULTS: Mapping[str, Any] = {
    "key": None,
    "effect": Effect.AT_MOST_ONCE.value,
    "not_applied_on": (),
    "reconcile": None,
    "settle_time": DEFAULT_SETTLE_TIME,
    "key_window": DEFAULT_KEY_WINDOW,
    "ignore_args": (),
    "aliases": (),
    "review": False,
    "review_timeout": None,
    "batch": None,
    "concurrency_key": None,
    "concurrency_limit": 1,
    "ordered": False,
    "rate": None,
    "rate_key": None,
    "debounce": None,
    "breaker": DEFAULT_BREAKER,
    "catch_up": 1,
    "durable": True,
}
LONGEST_WAIT = 100 * 365 * 86_400.0
# The due time of what only a signal ends, so that it needs no state of its own.
NO_END = 10 * LONGEST_WAIT
_LARGEST_COUNT = 10_000


class Options:
    """Onceproof's options, and those of Celery's that say how to retry."""

    def __init__(self, owner: str, given: Mapping[str, Any]) -> None:
        self.owner = owner
        self._given = {**DEFAULTS, **given}
        self._names_a_breaker = "breaker" in given

    def __getitem__(self, name: str) -> Any:
        return self._given.get(name)

    def refuse(self, name: str, demand: str) -> SetupError:
        return SetupError(f"{self.owner}: {name} must be {demand}, not {self[name]!r}.")

    def policy(self) -> Policy:
        effect = self._effect()
        retry_options = self["retry_kwargs"] or {}
        retrying = Options(self.owner, {**self._given, **retry_options})
        for switch in ("review", "durable", "ordered"):
            if not isinstance(self[switch], bool):
                raise self.refuse(switch, "True or False")
        if self["review_timeout"] is not None and not self["review"]:
            raise SetupError(f"{self.owner}: review_timeout needs review=True.")
        if self["concurrency_limit"] != 1 and self["concurrency_key"] is None:
            raise SetupError(f"{self.owner}: concurrency_limit needs a concurrency_key.")
        if self["ordered"] and (self["concurrency_key"] is None or self["concurrency_limit"] != 1):
            raise SetupError(
                f"{self.owner}: ordered needs a concurrency_key, with a concurrency_limit of 1."
            )
        return Policy(
            effect=effect,
            key_window=self.seconds("key_window"),
            reconciles=self.function("reconcile") is not None,
            settle_time=self.seconds("settle_time", optional=False, zero=True) or 0.0,
            max_retries=retrying.retry_limit(),
            retry_delay=retrying.seconds(
                "countdown" if "countdown" in retry_options else "default_retry_delay", zero=True
            ),
            backoff=self._backoff("retry_backoff", 0),
            backoff_max=self._backoff("retry_backoff_max", 600),
            jitter=bool(self._given.get("retry_jitter", True)),
            review=self["review"],
            review_timeout=self.seconds("review_timeout"),
            concurrency_limit=self.count("concurrency_limit"),
            ordered=self["ordered"],
            breaker=self._breaker(effect),
        )

    def _breaker(self, effect: Effect) -> int | None:
        """By default only where failures make outcomes unknown, which is what it is to stop."""
        is_never_unknown = effect is Effect.IDEMPOTENT and self["key_window"] is None
        if self["breaker"] is None or (is_never_unknown and not self._names_a_breaker):
            return None
        return self.count("breaker")

    def rate(self) -> rates.Rate | None:
        rate = rates.parse(self["rate"])
        if rate is None and self["rate"] is not None:
            raise self.refuse("rate", rates.DEMAND)
        return rate

    def debounce(self) -> float | None:
        seconds = self.seconds("debounce")
        if seconds and self["key"] is None:
            raise SetupError(f"{self.owner}: debounce needs a key, which names the subject.")
        if seconds and self["review"]:
            raise SetupError(
                f"{self.owner}: debounce cannot go with review, since a later call would replace "
                "the arguments that were approved."
            )
        if seconds and seconds > LONGEST_WAIT / 10:
            raise self.refuse("debounce", "at most ten years")
        return seconds

    def _effect(self) -> Effect:
        if self["effect"] not in list(Effect):
            raise self.refuse("effect", "one of " + ", ".join(repr(str(e)) for e in Effect))
        effect = Effect(self["effect"])
        if effect is Effect.AT_MOST_ONCE and self["autoretry_for"]:
            raise SetupError(
                f"{self.owner}: autoretry_for could apply an at_most_once effect twice. "
                "List errors that prove that nothing happened in not_applied_on, or use "
                'effect="idempotent" if the provider drops repeats, or add reconcile to ask it.'
            )
        if effect is Effect.STEPS and self["reconcile"] is not None:
            raise SetupError(f"{self.owner}: give reconcile to op.step(), for each step.")
        return effect

    def retry_limit(self) -> int | None:
        limit = self._given.get("max_retries", 3)
        if limit is None or limit == math.inf:
            return None
        if not isinstance(limit, int | float) or math.isnan(limit):
            raise self.refuse("max_retries", "a number, or None for no limit")
        return math.ceil(max(limit, 0))

    def _backoff(self, name: str, usual: float) -> float:
        given = self._given.get(name, usual)
        seconds = as_delay(given or 0)
        if seconds is None:
            raise self.refuse(name, "a number of seconds")
        return seconds

    def seconds(self, name: str, *, optional: bool = True, zero: bool = False) -> float | None:
        value = self[name]
        if value is None and optional:
            return None
        if not is_duration(value) or not (value or zero):
            raise self.refuse(name, f"a number of seconds, {'0 or more' if zero else 'above 0'}")
        return float(value)

    def count(self, name: str) -> int:
        if type(self[name]) is not int or not 1 <= self[name] <= _LARGEST_COUNT:
            raise self.refuse(name, f"a whole number from 1 to {_LARGEST_COUNT}")
        return int(self[name])

    def names(self, name: str) -> frozenset[str]:
        names = [self[name]] if isinstance(self[name], str) else self[name]
        if not isinstance(names, list | tuple | set | frozenset) or not all(
            isinstance(each, str) and each and each.isprintable() for each in names
        ):
            raise self.refuse(name, "a list of names")
        return frozenset(names)

    def function(self, name: str) -> Callable[..., Any] | None:
        function: Callable[..., Any] | None = self[name]
        if function is not None and (not callable(function) or yields(function)):
            raise self.refuse(name, "a function or an `async def`, with no `yield`")
        return function

    def error_types(self, name: str) -> tuple[type[BaseException], ...]:
        given = self[name]
        types = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in types):
            raise self.refuse(name, "a tuple of exception types")
        return types


def is_duration(value: object) -> bool:
    return (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and 0 <= value <= LONGEST_WAIT
    )


def as_delay(value: Any) -> float | None:
    """Seconds from any usual way to give them, brought within bounds. None if it is no time."""
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except OverflowError:
        seconds = math.inf if value > 0 else 0.0
    except (TypeError, ValueError):
        return None
    return None if math.isnan(seconds) else min(max(seconds, 0.0), LONGEST_WAIT)


def yields(function: object) -> bool:
    """A generator, async or not, has no one result to keep as a receipt."""
    return any(
        inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each)
        for each in _layers(function)
    )


def is_async(function: object) -> bool:
    return any(inspect.iscoroutinefunction(each) for each in _layers(function))


def runs_later(function: object) -> bool:
    """Calling such a function does none of its work, so its return would prove nothing."""
    return is_async(function) or yields(function)


def _layers(function: object) -> tuple[object, ...]:
    """An object is called through its class."""
    if inspect.isroutine(function) or not callable(function):
        return (function,)
    return function, type(function).__call__
