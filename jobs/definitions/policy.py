"""What a task promises about its effect. Stored with each claim, for workers without its code."""

import json
import random
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cached_property, lru_cache

DEFAULT_KEY_WINDOW = 23 * 3600.0
DEFAULT_SETTLE_TIME = 60.0
DEFAULT_BREAKER = 20


class Effect(StrEnum):
    AT_MOST_ONCE = "at_most_once"
    IDEMPOTENT = "idempotent"
    TRANSACTIONAL = "transactional"
    STEPS = "steps"


@dataclass(frozen=True)
class Policy:
    """Defaults are left out of the stored form, so they can never change."""

    effect: Effect = Effect.AT_MOST_ONCE
    key_window: float | None = DEFAULT_KEY_WINDOW
    reconciles: bool = False
    settle_time: float = DEFAULT_SETTLE_TIME
    max_retries: int | None = 3
    retry_delay: float | None = None  # only if the task sets one
    backoff: float = 0.0
    backoff_max: float = 600.0
    jitter: bool = True
    review: bool = False
    review_timeout: float | None = None
    concurrency_limit: int = 1
    ordered: bool = False
    breaker: int | None = DEFAULT_BREAKER
    retries_itself: bool = False  # a step whose errors its body sees only when retries have run out

    @cached_property
    def text(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        defaults = {field.name: field.default for field in fields(self)}
        chosen = {name: value for name, value in values.items() if value != defaults[name]}
        return json.dumps(chosen, separators=(",", ":"))

    def delay_before_retry(self, retries: int, otherwise: float) -> float:
        """As Celery's `retry_backoff`, `retry_backoff_max` and `retry_jitter` describe it."""
        if not self.backoff:
            return otherwise if self.retry_delay is None else self.retry_delay
        longest = min(self.backoff_max, self.backoff * 2.0 ** min(retries, 64))
        return random.uniform(0, longest) if self.jitter else longest


@lru_cache(maxsize=256)
def stored_policy(text: str | None) -> Policy:
    stored = json.loads(text or "{}")
    known = {field.name: stored[field.name] for field in fields(Policy) if field.name in stored}
    return Policy(**{**known, "effect": Effect(stored.get("effect", Effect.AT_MOST_ONCE))})
