"""What callers are told from Postgres, when Celery's result backend has no result for them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ...models import callers, operations
from ...models.postgres.statement import Executor
from ..base.codec import is_replaced
from ..errors import KeyConflict, OnceproofError, OperationFailed
from .replies import Replies

# A worker's own answer is worth waiting for: it has the body's exception, and its traceback.
_PATIENCE = 5.0
_PAGE = 1000
_REPORTER = "onceproof.report_failure"  # its receipt says why the tasks did not run
_RECEIPTS_AT_ONCE = 50


class Outcome(NamedTuple):
    value: Any
    error: Exception | None
    at: datetime


def outcomes_of(
    executor: Executor, replies: Replies, task_ids: Sequence[str]
) -> dict[str, Outcome]:
    """Leaves out ids that stand for no operation, and those that have yet to be answered."""
    known = [
        caller
        for start in range(0, len(task_ids), _PAGE)
        for caller in callers.with_outcome(executor, task_ids[start : start + _PAGE], _PATIENCE)
    ]
    outcomes = {}
    for start in range(0, len(known), _RECEIPTS_AT_ONCE):
        page = known[start : start + _RECEIPTS_AT_ONCE]
        records = {r.key: r for r in operations.read_many(executor, [each.key for each in page])}
        for task_id, key, conflicts, is_casualty in page:
            if (record := records.get(key)) is None:
                continue
            if record.task_id == task_id and is_replaced(record.result_type, record.result):
                continue  # its replacement answers
            if conflicts:
                conflict = KeyConflict(
                    f"{key!r} was first used for another call.\nUse a new key for a new "
                    f"operation, or see the first: {replies.command('ops show', key)}"
                )
                outcomes[task_id] = Outcome(None, conflict, record.now)
            elif is_casualty and replies.has_value(record):  # else it has that one's error
                why = replies.value_of(record) if record.task == _REPORTER else None
                failure = OperationFailed(
                    f"It has not run, since its canvas failed before it{f': {why}' if why else '.'}"
                )
                outcomes[task_id] = Outcome(None, failure, record.updated_at)
            elif record.is_concluded:  # a person may have run it again just now
                try:
                    outcomes[task_id] = Outcome(replies.value_of(record), None, record.updated_at)
                except OnceproofError as error:
                    outcomes[task_id] = Outcome(None, error, record.updated_at)
    return outcomes
