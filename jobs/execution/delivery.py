"""The seam between Celery and the guard: a delivery goes in, and an answer comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from ...models.operations import Record
from ...models.outbox import Message
from ...models.states import State
from ..definitions.task import Definition, Identity
from ..operations.outcomes import Outcome


class Mode(Enum):
    WORKER = "worker"
    EAGER = "eager"  # retries at once, as Celery's eager mode does
    DIRECT = "direct"  # never retries, as a task that is called directly does not


class Debt(Enum):
    """What the outbox owes the caller of this message."""

    NONE = "none"  # it does not have the message, or sends it again by itself
    OWED = "owed"  # this answer, and what follows it
    PAID = "paid"  # an earlier copy of the message has sent what follows it


@dataclass(slots=True)
class Delivery:
    definition: Definition
    key: str
    # None on a message from the outbox, whose key was worked out when it was recorded.
    identity: Identity | None
    task_id: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    body: Callable[[Sequence[Any], Mapping[str, Any], int], Any]  # also takes the retries so far
    message: Callable[[], Message]
    token: str  # its request's
    mode: Mode = Mode.WORKER
    withdrawn: State | None = None  # Celery would have dropped it: revoked, or expired
    is_followed: bool = False  # by a link, an errback, a chain or a chord
    # What the result backend has under an id: a plain task's outcome may be only there.
    stored_outcome: Callable[[str], Outcome | None] = lambda _: None
    headers: Mapping[str, Any] | None = None  # for the sender's trace

    @property
    def is_recorded(self) -> bool:
        return self.identity is None

    @property
    def debt(self) -> Debt:
        return Debt.OWED if self.is_recorded else Debt.NONE


class Verb(Enum):
    RETURN = "return"
    RAISE = "raise"
    RETRY = "retry"  # the outbox sends it again
    PARK = "park"  # the outbox sends it again, or another copy or its replacement gives the answer
    REVOKE = "revoke"


class Answer(NamedTuple):
    verb: Verb
    value: Any = None
    error: BaseException | None = None
    record: Record | None = None  # not read after a plain success
    debt: Debt = Debt.NONE
    is_replay: bool = False  # a repeated call, answered from what was recorded

    @property
    def in_outbox(self) -> bool:
        """Whether its message must be cleared once Celery has acted on the answer."""
        return self.debt in (Debt.OWED, Debt.PAID)

    @property
    def is_plain_success(self) -> bool:
        return self.verb is Verb.RETURN and self.record is None
