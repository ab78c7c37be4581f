"""The outcome of a replacement that ends in a plain task, which has no receipt of its own."""

import logging
from datetime import UTC, datetime
from typing import Any

from celery import group, states, uuid

from ...jobs.base.redacted_errors import redacted_error
from ...jobs.base.text import describe
from ...jobs.errors import OperationFailed, OutcomeUnknown
from ...jobs.operations.outcomes import Outcome, telling_of_failure
from ...models import callers
from ..messages.envelope import REPLACES_HEADER
from ..names import RESULT_TASK
from ..patches.missing_results import stored_state
from . import errbacks, trees
from .canvases import Canvases

logger = logging.getLogger("onceproof")


def marked(app: Any, signature: Any, task_id: str) -> Any:
    """Celery would add the task that gathers a group's results only after this."""
    gather = app.tasks["celery.accumulate"].s(index=0)
    steps = signature.tasks if trees.kind_of(signature) == "chain" else None
    if isinstance(signature, group):
        signature |= gather
    elif steps and isinstance(steps[-1], group):
        signature.tasks = [*steps[:-1], steps[-1] | gather]
    for task in trees.last_tasks(signature):
        if not trees.guarded(app, task):
            headers = task["options"].get("headers") or {}
            task["options"]["headers"] = {**headers, REPLACES_HEADER: task_id}
    return signature


def record(canvases: Canvases, task_id: str, state: str | None, value: Any) -> None:
    """As the receipt of an operation, to which the id then leads. It never fails its task."""
    if state not in (states.SUCCESS, states.FAILURE):
        return
    if state == states.FAILURE:
        value = telling_of_failure(f"Its replacement raised {describe(redacted_error(value))}")
    app, key, plan = canvases.app, uuid(), canvases.new_plan()
    try:
        with plan.expanding(app.backend):
            options = {"task_id": key, "add_to_parent": False, **errbacks.here(app)}
            app.tasks[RESULT_TASK].apply_async((value,), **options)
        with canvases.own_commit() as database, database.atomic() as transaction:
            plan.commit(transaction)
            if state == states.SUCCESS:
                callers.add_duplicate(transaction, callers.Caller(task_id, key, False), None)
            else:
                callers.add_casualties(transaction, key, [task_id])
        plan.announce()
    except Exception as error:
        logger.warning(
            "Only the result backend has the outcome of %s: %s", task_id, describe(error)
        )


def stored_outcome(backend: Any, key: str, task_id: str) -> Outcome | None:
    """For what was not recorded: it was revoked, say, or a plain step before it failed."""
    try:
        if stored_state(backend, task_id) not in states.READY_STATES:
            return None
        meta = backend.get_task_meta(task_id, cache=False)
    except Exception as error:  # each backend has its own
        logger.warning("The result of %s was not read: %s", task_id, describe(error))
        return None
    if meta["status"] == states.SUCCESS:
        return Outcome(meta["result"], None, datetime.now(UTC))
    if not isinstance(meta["result"], BaseException):  # it has just been lost
        return None
    why = f"{key!r} replaced itself, and its replacement raised {describe(meta['result'])}"
    is_settled = not isinstance(meta["result"], OutcomeUnknown)
    return Outcome(None, OperationFailed(why), datetime.now(UTC), is_settled)
