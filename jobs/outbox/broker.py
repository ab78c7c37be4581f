"""What the relay needs of a message broker."""

from collections.abc import Sequence
from typing import Protocol

from ...models.outbox import Outgoing


class Broker(Protocol):
    """Each method raises `Unavailable` if the broker as a whole cannot serve it."""

    def publish(self, batch: Sequence[Outgoing]) -> dict[int, str | Exception | None]:
        """For each id, the queue that it went to (None if unknown), or why it alone was refused."""
        ...

    def depth(self, queue: str) -> int:
        """How many messages wait in a queue."""
        ...

    def largest_pack(self) -> int:
        """How many rows one message may stand for."""
        ...

    def epoch(self) -> str | None:
        """Changes when the broker has lost all its data. None if the broker cannot tell."""
        ...
