"""Onceproof makes Celery jobs trustworthy: effects happen once, and done means proven."""

from onceproof.jobs.errors import (
    InvalidCall,
    InvalidKey,
    KeyConflict,
    NotApplied,
    NotFound,
    OnceproofError,
    OperationFailed,
    OutcomeUnknown,
    SetupError,
    StaleDecision,
    Unavailable,
)
from onceproof.jobs.event import Event
from onceproof.jobs.operations.context import Applied, current_operation
from onceproof.jobs.operations.snapshot import Operation
from onceproof.jobs.pipelines.todo import Assignment, Run, Todo
from onceproof.jobs.pipelines.work import Check, Work
from onceproof.jobs.review import Review
from onceproof.models.states import State
from onceproof.tasks.once_task import OnceTask
from onceproof.tasks.onceproof import Onceproof

__all__ = [
    "Applied",
    "Assignment",
    "Check",
    "Event",
    "InvalidCall",
    "InvalidKey",
    "KeyConflict",
    "NotApplied",
    "NotFound",
    "OnceTask",
    "Onceproof",
    "OnceproofError",
    "Operation",
    "OperationFailed",
    "OutcomeUnknown",
    "Review",
    "Run",
    "SetupError",
    "StaleDecision",
    "State",
    "Todo",
    "Unavailable",
    "Work",
    "current_operation",
]
