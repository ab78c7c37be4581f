"""`once.events`. Subscribing happens while modules are imported, so it touches no server."""

import difflib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..jobs.errors import SetupError
from ..jobs.pipelines.evidence import Role
from ..jobs.pipelines.values import TodoState
from ..jobs.snapshots import Event
from ..models.states import State
from .task import OnceTask

if TYPE_CHECKING:
    from .runtime import Runtime

_TYPES = (
    *(f"operation.{word}" for word in (*State, "replayed", "conflict", "late_result")),
    *(f"operation.{word}" for word in ("cancel_requested", "reconcile", "forgotten")),
    *(f"review.{word}" for word in ("open", "approved", "denied", "superseded", "expired")),
    *(f"run.{role}" for role in Role),
    *(f"todo.{state}" for state in TodoState),
)


class Events:
    def __init__(self, runtime: Callable[[], "Runtime"]) -> None:
        self._runtime = runtime
        self._attached: Runtime | None = None
        self._subscriptions: list[tuple[str, Any]] = []

    def list(
        self, since: int | None = None, limit: int = 100, key: str | None = None
    ) -> list[Event]:
        """Events in order, after the one whose `cursor` is `since`. None is ever skipped."""
        return self._runtime().events.list(since, limit, key)

    def subscribe(self, type: str, task: Any) -> None:  # noqa: A002  the interface's name
        """From now on, runs `task(event: dict)` as one operation for each event of this type."""
        if type not in _TYPES:
            nearest = difflib.get_close_matches(str(type), _TYPES, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"They are: {', '.join(_TYPES)}."
            raise SetupError(f"{type!r} is not a type of event. {hint}")
        # A task that Celery has yet to make is checked later: making it now would finalise the app.
        if getattr(task, "__evaluated__", lambda: True)():
            _check(task)
        self._subscriptions.append((type, task))
        if self._attached:
            self._attached.subscribers.declare(type, _check(task))

    def _attach(self, runtime: "Runtime") -> None:
        for type_, task in self._subscriptions:
            runtime.subscribers.declare(type_, _check(task))
        self._attached = runtime


def _check(task: Any) -> str:
    if not isinstance(task, OnceTask):
        raise SetupError(f"A subscriber must be defined with @once.task, and {task!r} is not.")
    try:
        task._definition.bind([{}], {})
    except ValueError:
        raise SetupError(f"The subscriber {task.name} must take one argument, the event.") from None
    return str(task.name)
