"""What callers are told from Postgres, when Celery's result backend has no result for them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ...models import callers, operations
from ...models.callers import Caller
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ..errors import KeyConflict, OnceproofError, OperationFailed, OutcomeUnknown
from .replies import Replies, is_handed_on

# A worker's own answer is worth waiting for: it has the body's exception, and its traceback.
_PATIENCE = 5.0
_PAGE = 1000
_RECEIPTS_AT_ONCE = 50
_FAILURE = "onceproof_failure"
NOT_RUN = "It has not run, since its canvas failed before it"


class Outcome(NamedTuple):
    value: Any
    error: Exception | None
    at: datetime
    # False while a step is unknown, or a canvas goes on after a decision about that step.
    is_settled: bool = True


def telling_of_failure(message: str) -> dict[str, str]:
    """The result of an operation that speaks for tasks which have no operation of their own."""
    return {_FAILURE: message}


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
        for caller in page:
            record = records.get(caller.key)
            if record and (outcome := _outcome(executor, replies, caller, record, ())):
                outcomes[caller.task_id] = outcome
    return outcomes


def of_replacement(
    executor: Executor, replies: Replies, replaced: Record, passed: tuple[str, ...] = ()
) -> Outcome | None:
    """It has the first caller's id. It may be a duplicate of another that was replaced."""
    if replaced.key not in passed:
        for caller in callers.with_outcome(executor, [replaced.task_id], 0.0):
            if record := operations.read(executor, caller.key):
                return _outcome(executor, replies, caller, record, (*passed, replaced.key))
    return None


def _outcome(
    executor: Executor, replies: Replies, caller: Caller, record: Record, passed: tuple[str, ...]
) -> Outcome | None:
    if is_handed_on(record) and record.task_id == caller.task_id and not caller.is_casualty:
        return None  # its replacement has yet to end
    if caller.conflicts:
        conflict = KeyConflict(
            f"{record.key!r} was first used for another call.\nUse a new key for a new "
            f"operation, or see the first: {replies.command('ops show', record.key)}"
        )
        return Outcome(None, conflict, record.now)
    outcome = None
    if is_handed_on(record):
        outcome = of_replacement(executor, replies, record, passed)
    elif record.is_concluded:  # a person may have run it again just now
        try:
            outcome = Outcome(replies.value_of(record), None, record.updated_at)
        except OnceproofError as error:
            outcome = Outcome(None, error, record.updated_at, not isinstance(error, OutcomeUnknown))
    if caller.is_casualty and record.state is State.SUCCEEDED and not (outcome and outcome.error):
        said = outcome and isinstance(outcome.value, Mapping) and outcome.value.get(_FAILURE)
        failure = OperationFailed(str(said or f"{NOT_RUN}."))
        return Outcome(None, failure, record.updated_at, bool(said))
    return outcome
