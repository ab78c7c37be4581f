"""Takes the place of the app's `send_task`. It stays light: plain tasks pass through it too."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from celery import Celery

from ...jobs.base import tracing
from ...jobs.definitions.parameters import signature_of
from ..messages.envelope import REPLACES_HEADER
from ..patches.missing_results import back_up_results
from ..patches.tasks import registered
from ..task import OnceTask
from .lost_results import LostResults

if TYPE_CHECKING:
    from .sender import Send, Sender

# The app whose calls are being collected, and those so far.
collection: ContextVar[tuple[Any, "list[Send]"] | None] = ContextVar(
    "onceproof_collection", default=None
)

_AFTER_KWARGS = list(signature_of(Celery.send_task).parameters)[4:-1]


def collected_by(app: Any) -> "list[Send] | None":
    current = collection.get()
    return current[1] if current and current[0] is app else None


def take_over_sending(
    app: Any, sender: Callable[[], "Sender"], lost: Callable[[], LostResults]
) -> None:
    back_up_results(app, lost)

    def send_task(name: str, args: Any = None, kwargs: Any = None, *more: Any, **given: Any) -> Any:
        given.update(zip(_AFTER_KWARGS, more, strict=False))
        task = given.get("task_type") or registered(app, name)
        result = None
        if (isinstance(task, OnceTask) and task.durable) or collected_by(app) is not None:
            result = sender().send(name, task, args, kwargs, given)
        if result is None:
            if isinstance(task, OnceTask) and tracing.is_on():
                given["headers"] = tracing.with_context(given.get("headers"))
            result = type(app).send_task(app, name, args, kwargs, **given)
        # One that this app lacks may be guarded. A mock has no id.
        if isinstance(task_id := getattr(result, "id", None), str):
            may_be_guarded = task is None or isinstance(task, OnceTask)
            is_recorded = may_be_guarded or REPLACES_HEADER in (given.get("headers") or ())
            lost().note_sent(task_id, is_operation=is_recorded and not given.get("ignore_result"))
        return result

    app.send_task = send_task
