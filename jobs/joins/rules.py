"""When a join's handler is called."""

from enum import Enum, auto

from ...models.joins import Join
from ...models.states import State


class Call(Enum):
    FIRE = auto()
    FAIL = auto()


def call_for(join: Join, *, needs_success: bool) -> Call | None:
    """A join that has failed can still fire, once a person has run its failed members again."""
    if join.fired_at or join.erased_at:
        return None
    succeeded = join.counts.get(State.SUCCEEDED, 0)
    if needs_success and join.ended > succeeded:
        return None if join.failed_at else Call.FAIL
    is_whole = join.closed_at is not None and join.total >= (join.size or 0)
    return Call.FIRE if is_whole and join.ended == join.total else None
