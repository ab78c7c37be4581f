"""The seam between Celery and the guard: a delivery goes in, and an answer comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ...models.operations import Record
from ...models.outbox import Message
from ...models.states import State
from ..definitions.task import Definition, Identity


class Mode(Enum):
    WORKER = "worker"
    EAGER = "eager"  # retries at once, as Celery's eager mode does
    DIRECT = "direct"  # never retries, as a task that is called directly does not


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
    token: str
    mode: Mode = Mode.WORKER
    withdrawn: State | None = None  # Celery would have dropped it: revoked, or expired
    is_followed: bool = False  # by a link, an errback, a chain or a chord

    @property
    def is_recorded(self) -> bool:
        return self.identity is None


class Verb(Enum):
    RETURN = "return"
    RAISE = "raise"
    RETRY = "retry"  # the outbox sends it again
    PARK = "park"  # the outbox sends it again, or another copy of it gives the answer
    REVOKE = "revoke"


@dataclass(slots=True)
class Answer:
    verb: Verb
    value: Any = None
    error: BaseException | None = None
    is_replay: bool = False
    was_given: bool = False  # an earlier copy of this message has sent what follows it
    gives_way: bool = False  # to another copy, which is giving this `value` or `error` right now
    record: Record | None = None  # not read after a plain success
    in_outbox: bool = False  # its message must be cleared once Celery has acted on the answer
    let_go: Callable[[], None] | None = None  # gives up a lease that was kept until then
