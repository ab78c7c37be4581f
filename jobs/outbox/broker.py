"""What the relay needs of a message broker."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from ...models.outbox import Outgoing


class Destination(NamedTuple):
    queue: str | None  # None if the app's configuration does not tell
    line: str  # messages of one line leave the broker in the order in which they entered it


class Packing(NamedTuple):
    """Leave for a row to share a message with others of its task."""

    most: int
    concurrency_key: str | None = None  # which those must have too


class Broker(Protocol):
    """Each method raises `Unavailable` if the broker as a whole cannot serve it."""

    def may_pack(self, row: Outgoing) -> bool:
        """Whether a pack can honour all of its options."""
        ...

    def publish(
        self, batch: Sequence[Outgoing], taken_at: datetime, packing: Mapping[int, Packing]
    ) -> dict[int, Destination | Exception]:
        """For each id, where it went, or why it alone was refused."""
        ...

    def publish_marker(self, behind: Outgoing, taken_at: datetime) -> None:
        """Sends an empty message down that one's line. A worker only reports its arrival."""
        ...

    def depth(self, queue: str) -> int:
        """How many messages wait in a queue."""
        ...

    def close(self) -> None: ...

    def epoch(self) -> str | None:
        """Changes when the broker has lost all its data. None if the broker cannot tell."""
        ...
