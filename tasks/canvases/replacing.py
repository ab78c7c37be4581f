"""`replace()`: the operation's receipt and its replacement commit together."""

from collections.abc import Callable
from typing import Any

from celery import uuid
from celery.exceptions import Ignore

from ...jobs.base.codec import replaced
from ...jobs.errors import KeyConflict
from ...jobs.execution.context import current_operation
from ...jobs.execution.receipt import Continued
from ...models import joins, outbox_writes
from ...models.postgres.statement import Executor
from ..messages.envelope import KEY_HEADER
from ..task import definition_of
from . import errbacks, plain_replacements, replaced_members, trees
from .canvases import Canvases
from .places import place_of
from .plan import Plan


def replace(canvases: Canvases, request: Any, signature: Any, theirs: Callable[[Any], Any]) -> Any:
    """Raises Celery's `Ignore`, and leaves what is to be recorded in `request.replacements`."""
    app, key = canvases.app, current_operation().key
    copy = trees.copied(signature)
    for task in trees.last_tasks(copy):
        _keep_apart(app, task)
    if request.is_eager:
        return theirs(copy)
    plan, ignore = canvases.new_plan(), None
    with plan.expanding(app.backend):
        try:
            value = theirs(plain_replacements.marked(app, canvases.checked(copy), request.id))
        except Ignore as raised:
            ignore = raised
    if any(send.key == key for send in plan.sends):
        raise KeyConflict(f"{key!r} cannot be replaced by a call with the same key.")
    plan.prepare_backend()
    place, task_id = place_of(request.chord), request.id
    queue = errbacks.here(app).get("queue")

    def commit(transaction: Executor) -> None:
        if ignore:
            if place:  # it is the replacement's now, or will be its last step's
                joins.remove(transaction, *place, key)
            outbox_writes.drop_replaced(transaction, key, task_id)
        plan.commit(transaction)
        if ignore:
            replaced_members.hand_on(canvases, transaction, key, _heir(plan, task_id), queue)

    if ignore is None:  # the task's own `on_replace` has returned, so the body goes on
        with canvases.own_commit() as database:
            commit(database)
        return value
    request.replacements.append(Continued(commit, replaced(task_id)))
    plan.tell_tracers()
    raise ignore


def _heir(plan: Plan, task_id: str) -> str | None:
    """The key of the operation that has taken over the id, if that is recorded already."""
    recorded = next((send.recorded for send in plan.sends if send.task_id == task_id), None)
    return recorded.key if recorded and not recorded.conflicts else None


def _keep_apart(app: Any, signature: Any) -> None:
    """It inherits the id, which is already the key of an operation that has no other."""
    task, options = trees.guarded(app, signature), signature["options"]
    if task and not definition_of(task).has_key and not options.get("task_id"):
        options["headers"] = {KEY_HEADER: uuid(), **(options.get("headers") or {})}
