"""A review and its tokens, as callers see them."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class Review:
    key: str
    version: int
    state: str  # open, approved, denied, superseded or expired
    subject: str
    expires_at: datetime | None
    decided_by: str | None
    reason: str | None  # why it was denied, sent back or opened again


@dataclass(frozen=True, slots=True, kw_only=True)
class ReviewTokens:
    approve: str = field(repr=False)
    deny: str = field(repr=False)
