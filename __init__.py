"""Onceproof makes Celery jobs trustworthy: effects happen once, and done means proven."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from onceproof.jobs.errors import (
        Declined,
        InvalidCall,
        InvalidKey,
        KeyConflict,
        NotApplied,
        NotFound,
        OnceproofError,
        OperationFailed,
        OutboxUnavailable,
        OutcomeUnknown,
        SetupError,
        StaleDecision,
        Throttled,
        Unavailable,
        WrongArguments,
    )
    from onceproof.jobs.execution.context import Applied, CurrentOperation, current_operation
    from onceproof.jobs.pipelines.values import (
        Assignment,
        Check,
        Evidence,
        Run,
        Todo,
        TodoState,
        Work,
    )
    from onceproof.jobs.pipelines.verdict import Verdict
    from onceproof.jobs.snapshots import Attempt, Event, Group, Operation, Review
    from onceproof.models.states import State
    from onceproof.tasks.app import Onceproof
    from onceproof.tasks.task import OnceTask

__all__ = [
    "Applied",
    "Assignment",
    "Attempt",
    "Check",
    "CurrentOperation",
    "Declined",
    "Event",
    "Evidence",
    "Group",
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
    "OutboxUnavailable",
    "OutcomeUnknown",
    "Review",
    "Run",
    "SetupError",
    "StaleDecision",
    "State",
    "Throttled",
    "Todo",
    "TodoState",
    "Unavailable",
    "Verdict",
    "Work",
    "WrongArguments",
    "current_operation",
]

# Every `celery` call imports this package for its command, so the names load on first use.
_SOURCES = (
    "onceproof.jobs.errors",
    "onceproof.jobs.execution.context",
    "onceproof.jobs.pipelines.values",
    "onceproof.jobs.pipelines.verdict",
    "onceproof.jobs.snapshots",
    "onceproof.models.states",
    "onceproof.tasks.app",
    "onceproof.tasks.task",
)

if not typing.TYPE_CHECKING:

    def __getattr__(name):
        for source in _SOURCES if name in __all__ else ():
            if hasattr(module := importlib.import_module(source), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
