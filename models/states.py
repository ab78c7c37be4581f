"""The states of an operation."""

from enum import StrEnum


class State(StrEnum):
    PENDING = "pending"
    AWAITING_REVIEW = "awaiting_review"
    RUNNING = "running"
    OUTCOME_UNKNOWN = "outcome_unknown"
    FAILED = "failed"
    SUCCEEDED = "succeeded"
    DENIED = "denied"
    EXPIRED = "expired"
    CANCELLED = "cancelled"
    ABORTED = "aborted"


FINAL_STATES = frozenset(
    {State.SUCCEEDED, State.DENIED, State.EXPIRED, State.CANCELLED, State.ABORTED}
)
ENDED_STATES = FINAL_STATES | {State.FAILED}
LIVE_STATES = frozenset({State.PENDING, State.AWAITING_REVIEW, State.RUNNING})
