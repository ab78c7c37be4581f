"""Delivering a signal to a workflow."""

from ...models import waits
from ...models.payload import Payload
from ...models.postgres.statement import Executor
from ..errors import InvalidCall, NotFound, StaleDecision

_MADE = ("woke", "kept")
_NOT_MADE = ("repeated", "late")


def deliver(executor: Executor, key: str, name: str, data: Payload, by: str | None) -> bool:
    """False if one of that name stands already, or the wait for it has timed out."""
    outcome = waits.signal(executor, key, name, data, by)
    if outcome in (*_MADE, *_NOT_MADE):
        return outcome in _MADE
    if outcome == "not_found":
        raise NotFound(f"No operation has the key {key!r}.")
    if outcome == "no_workflow":
        raise InvalidCall(f'{key!r} is no call of an effect="steps" task, so it takes no signal.')
    how = "is being undone" if outcome == "undoing" else f"has ended {outcome}"
    raise StaleDecision(f"{key!r} {how}, so it takes no signal. {name!r} was not delivered.")
