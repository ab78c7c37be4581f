"""Keeps a guarded task's row in Flower's own list true to what the guard decided.

Celery ranks states: SUCCESS and FAILURE hide any of ours, and ours would hide the STARTED of a
later delivery. So Celery's state and the guard's word are kept apart here, and one is shown.
"""

import ast
import re
from dataclasses import dataclass
from typing import Any

from celery import states

from ..messages.envelope import KEY_HEADER
from ..worker.announcements import KEY_PREFIX, NO_FAILURES, Shown

_KEY = re.compile(re.escape(KEY_PREFIX) + r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_SUBJECTS = frozenset(Shown)
_ENDINGS = states.READY_STATES | {states.RETRY}
_EXPLAINS = {Shown.REPLAYED: states.SUCCESS, **dict.fromkeys(NO_FAILURES, states.FAILURE)}


@dataclass
class _Row:
    """Times order the events, since a pool's child overtakes the worker's main process."""

    celery_state: str
    word: Shown | None = None
    said_at: float = 0.0

    @property
    def state(self) -> str:
        is_over = self.celery_state in _ENDINGS
        if self.word and (not is_over or _EXPLAINS.get(self.word) == self.celery_state):
            return self.word.upper()
        return self.celery_state


def key_of(task: Any) -> str | None:
    found = _KEY.match(task.kwargs) if isinstance(task.kwargs, str) else None
    try:
        return str(ast.literal_eval(found[1])) if found else None
    except (SyntaxError, ValueError):
        return None


def with_guards_word(apply_event: Any) -> Any:
    """Wraps `event` of Celery's `events.state.Task`."""

    def event(
        task: Any,
        subject: str,
        timestamp: float | None = None,
        local_received: float | None = None,
        fields: dict[str, Any] | None = None,
    ) -> None:
        fields, at = fields or {}, timestamp or 0.0
        is_ours = subject in _SUBJECTS and KEY_HEADER in fields
        row: _Row | None = vars(task).get("_onceproof")
        if row is None and not is_ours and not str(fields.get("kwargs")).startswith(KEY_PREFIX):
            apply_event(task, subject, timestamp, local_received, fields)
            return
        row = task._onceproof = row or _Row(task.state)  # noqa: SLF001 - our own name
        if is_ours:
            if subject == Shown.REPLAYED or at >= max(row.said_at, task.received or 0.0):
                row.word, row.said_at = Shown(subject), at
            task.timestamp = task.timestamp or timestamp
        elif row.celery_state != states.SUCCESS or (subject == "received" and not task.name):
            # Anything after a success is a copy of the message, which did nothing.
            if subject == "received" and row.word and at > row.said_at:
                row.word, row.celery_state, task.exception = None, states.PENDING, None
                task.traceback = None
            task.state = row.celery_state
            apply_event(task, subject, timestamp, local_received, fields)
            row.celery_state = task.state
            if task.state == states.SUCCESS:  # an earlier delivery's failure may have come late
                task.exception = task.traceback = None
        task.state = row.state

    return event
