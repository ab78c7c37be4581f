"""A member of a group that replaces itself gives its place to its replacement.

Where that is not one recorded operation, the place goes to an operation that waits for its outcome.
"""

import hashlib
from collections.abc import Mapping

from ...jobs.base.codec import REPLACED_PREFIX
from ...jobs.base.text import describe
from ...jobs.errors import NotApplied, Unavailable
from ...jobs.execution import replaced
from ...jobs.joins import members
from ...jobs.operations import outcomes
from ...jobs.operations.replies import Replies
from ...models import joins, operations
from ...models.postgres.statement import Executor
from ..names import REPLACEMENT_TASK
from . import plain_replacements
from .canvases import Canvases


def hand_on(
    canvases: Canvases, transaction: Executor, key: str, heir: str | None, queue: str | None
) -> None:
    """In the commit of its receipt. `heir` is the operation that is the whole replacement."""
    for join_id, place in joins.places_of(transaction, key):
        if joins.is_group(join_id):
            if heir is not None:
                members.replace(transaction, join_id, place, heir)
            # The heir may be a duplicate of one that has replaced itself too.
            _await_those_replaced(canvases, transaction, join_id, {heir or key: queue})


def _await_those_replaced(
    canvases: Canvases, transaction: Executor, join_id: str, queues: Mapping[str, str | None]
) -> None:
    app = canvases.app
    for place, key in joins.with_receipt_like(transaction, join_id, list(queues), REPLACED_PREFIX):
        digest = hashlib.sha256(ascii((join_id, place, key)).encode()).hexdigest()
        waiter, plan = f"replacement:{digest[:32]}", canvases.new_plan()
        route = {"queue": queues[key]} if queues[key] else {}
        with plan.expanding(app.backend):
            task = app.tasks[REPLACEMENT_TASK]
            task.apply_async((key,), task_id=waiter, add_to_parent=False, **route)
        plan.commit(transaction)
        members.replace(transaction, join_id, place, waiter)


class ReplacedMembers:
    def __init__(self, canvases: Canvases, replies: Replies) -> None:
        self._canvases = canvases
        self._replies = replies

    def follow(self, transaction: Executor, join_id: str, queues: Mapping[str, str | None]) -> None:
        """For those of these new members that replaced themselves before they joined."""
        _await_those_replaced(self._canvases, transaction, join_id, queues)

    def check(self, key: str) -> None:
        """Returns if its replacement has succeeded. Else it fails the attempt, or retries it."""
        try:
            with self._canvases.own_commit() as database:
                if (record := operations.read(database, key)) is None:
                    raise NotApplied(f"{key!r} has been dropped.", retry=False)
                outcome = outcomes.of_replacement(database, self._replies, record)
        except Unavailable as error:
            raise NotApplied(describe(error)) from error
        if not (outcome and outcome.is_settled):
            backend = self._canvases.app.backend
            stored = plain_replacements.stored_outcome(backend, key, record.task_id)
            outcome = replaced.unless_stale(stored, record)
        if not (outcome and outcome.is_settled):
            why = f"The replacement of {key!r} has yet to end, or to be settled."
            raise NotApplied(why, countdown=replaced.pause_for(record))
        if outcome.error:
            raise NotApplied(describe(outcome.error), retry=False)
