"""A signal that a person sends, and what became of it, in words."""

from typing import Literal, NamedTuple

from ...models import operations, waits
from ...models.postgres.statement import Executor
from ...models.waits import Kind
from ..base.masking import masked
from ..base.phrases import When
from .operations import Operations
from .reasons import awaited


class Sent(NamedTuple):
    key: str
    name: str
    outcome: Literal["delivered", "repeated", "late"]
    message: str


def send_signal(
    executor: Executor, library: Operations, key: str, name: str, data: object, by: str, when: When
) -> Sent:
    """Raises what `once.operations.signal` does. A wait's row never changes its mind."""
    is_delivered = library.signal(key, name, data, by=by)
    record = operations.find(executor, key, key)
    key = record.key if record else key
    rows = (it for it in waits.of(executor, key) if (it.kind, it.name) == (Kind.SIGNAL, name))
    wait = next(rows, None)
    if is_delivered:
        message = f"Delivered the signal {name!r} to {key!r}."
        if wait and wait.begun_at is None:  # as with a misspelt name
            message += " It is kept until the workflow waits for that name."
            if reason := record and awaited(record):
                message += f" For now it waits for {reason}."
        return Sent(key, name, "delivered", message)
    if wait and wait.signalled_at:
        sender = f" from {masked(wait.signalled_by)}" if wait.signalled_by else ""
        message = (
            f"This repeats the signal {name!r} that {key!r} got{sender} at "
            f"{when(wait.signalled_at)}. That one stands, with its data, and nothing was changed."
        )
        return Sent(key, name, "repeated", message)
    at = f" at {when(wait.wakes_at)}" if wait and wait.wakes_at else ""
    message = f"The signal {name!r} came too late: {key!r} timed out waiting for it{at}."
    return Sent(key, name, "late", f"{message} It was not delivered.")
