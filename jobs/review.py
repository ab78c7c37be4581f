"""A review and its tokens, as callers see them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

ReviewKind = Literal["operation", "todo"]
ReviewState = Literal["open", "approved", "denied", "superseded", "expired"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Review:
    key: str
    version: int
    kind: ReviewKind
    state: ReviewState
    subject: str
    opened_at: datetime
    expires_at: datetime | None
    decided_at: datetime | None
    decided_by: str | None
    reason: str | None  # why it was denied, sent back or opened again


@dataclass(frozen=True, slots=True, kw_only=True)
class ReviewTokens:
    approve: str = field(repr=False)
    deny: str = field(repr=False)
