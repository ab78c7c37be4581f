"""Checking a task's or a step's options, when it is defined."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import SetupError
from .policy import DEFAULT_KEY_WINDOW, DEFAULT_SETTLE_TIME, Effect, Policy

DEFAULTS: Mapping[str, Any] = {
    "key": None,
    "effect": Effect.AT_MOST_ONCE.value,
    "not_applied_on": (),
    "reconcile": None,
    "settle_time": DEFAULT_SETTLE_TIME,
    "key_window": DEFAULT_KEY_WINDOW,
    "ignore_args": (),
    "review": False,
    "review_timeout": None,
    "batch": None,
    "concurrency_key": None,
    "concurrency_limit": 1,
    "catch_up": 1,
}
LONGEST_WAIT = 100 * 365 * 86_400.0
_LARGEST_COUNT = 10_000


class Options:
    """Onceproof's options, and those of Celery's that say how to retry."""

    def __init__(self, owner: str, given: Mapping[str, Any]) -> None:
        self.owner = owner
        self._given = {**DEFAULTS, **given}

    def __getitem__(self, name: str) -> Any:
        return self._given.get(name)

    def refuse(self, name: str, demand: str) -> SetupError:
        return SetupError(f"{self.owner}: {name} must be {demand}, not {self[name]!r}.")

    def policy(self) -> Policy:
        effect = self._effect()
        retry_options = self["retry_kwargs"] or {}
        if not isinstance(self["review"], bool):
            raise self.refuse("review", "True or False")
        if self["review_timeout"] is not None and not self["review"]:
            raise SetupError(f"{self.owner}: review_timeout needs review=True.")
        if self["concurrency_limit"] != 1 and self["concurrency_key"] is None:
            raise SetupError(f"{self.owner}: concurrency_limit needs a concurrency_key.")
        return Policy(
            effect=effect,
            key_window=self._seconds("key_window"),
            reconciles=self.function("reconcile") is not None,
            settle_time=self._seconds("settle_time", optional=False, zero=True) or 0.0,
            max_retries=retry_options.get("max_retries", self._given.get("max_retries", 3)),
            retry_delay=retry_options.get(
                "countdown", self._seconds("default_retry_delay", zero=True)
            ),
            backoff=float(self["retry_backoff"] or 0),
            backoff_max=float(self._given.get("retry_backoff_max", 600)),
            jitter=bool(self._given.get("retry_jitter", True)),
            review=self["review"],
            review_timeout=self._seconds("review_timeout"),
            concurrency_limit=self.count("concurrency_limit"),
        )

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
        if effect is Effect.AT_MOST_ONCE and self["batch"] is not None:
            raise SetupError(
                f"{self.owner}: batch is not for at_most_once, where one crash would make every "
                'member unknown. Use effect="idempotent" or "transactional", or leave batch out.'
            )
        if effect is Effect.STEPS and self["reconcile"] is not None:
            raise SetupError(f"{self.owner}: give reconcile to op.step(), for each step.")
        return effect

    def _seconds(self, name: str, *, optional: bool = True, zero: bool = False) -> float | None:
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

    def function(self, name: str) -> Callable[..., Any] | None:
        function: Callable[..., Any] | None = self[name]
        if function is not None and (not callable(function) or runs_later(function)):
            raise self.refuse(name, "an ordinary function")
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


def runs_later(function: object) -> bool:
    """Calling such a function does none of its work, so its return would prove nothing."""
    return (
        inspect.iscoroutinefunction(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    )
