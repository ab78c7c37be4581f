"""`once.events`. Subscribing happens while modules are imported, so it touches no server."""

import difflib
from typing import Any

from ..jobs.errors import SetupError
from ..jobs.pipelines.evidence import Role
from ..jobs.pipelines.values import TodoState
from ..jobs.snapshots import Event
from ..models.states import State
from .services import Services

_TYPES = (
    *(f"operation.{word}" for word in (*State, "replayed", "conflict", "late_result")),
    *(f"operation.{word}" for word in ("cancel_requested", "reconcile", "forgotten")),
    *(f"operation.{word}" for word in ("signalled", "late_signal")),
    *(f"review.{word}" for word in ("open", "approved", "denied", "superseded", "expired")),
    *(f"run.{role}" for role in Role),
    *(f"todo.{state}" for state in TodoState),
    "todo.forgotten",
    "task.held",
    "task.released",
)


class Events:
    def __init__(self, services: Services) -> None:
        self._services = services

    def list(
        self, since: int | None = None, limit: int = 100, key: str | None = None
    ) -> list[Event]:
        """Events in order, after the one whose `cursor` is `since`. None is ever skipped."""
        return self._services.runtime.events.list(since, limit, key)

    def subscribe(self, type: str, task: Any) -> None:  # noqa: A002  the interface's name
        """From now on, runs `task(event: dict)` as one operation for each event of this type."""
        if type not in _TYPES:
            nearest = difflib.get_close_matches(str(type), _TYPES, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"They are: {', '.join(_TYPES)}."
            raise SetupError(f"{type!r} is not a type of event. {hint}")
        self._services.subscribe(type, task)
