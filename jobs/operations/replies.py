"""What a caller is told about an operation."""

import shlex
from contextlib import suppress
from typing import Any

from ...models import events
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base.codec import Receipts, is_replaced
from ..definitions.task import Call, Definition
from ..errors import KeyConflict, OperationFailed, OutcomeUnknown, Unavailable
from .matching import is_same_task, retyped


def is_handed_on(record: Record) -> bool:
    """Whether it replaced itself. Its receipt then says nothing of how its replacement ends."""
    return is_replaced(record.result_type, record.result)


class Replies:
    def __init__(self, database: Executor, receipts: Receipts, app_name: str) -> None:
        self._database = database
        self._receipts = receipts
        self._app_name = app_name

    def command(self, words: str, key: str) -> str:
        quoted = f"-- {shlex.quote(key)}" if key.startswith("-") else shlex.quote(key)
        return f"celery -A {shlex.quote(self._app_name)} onceproof {words} {quoted}"

    def has_value(self, record: Record) -> bool:
        return record.state is State.SUCCEEDED and not is_handed_on(record)

    def value_of(self, record: Record) -> Any:
        """The receipt; or raises the error that stands for the operation's state."""
        if self.has_value(record):
            return self._receipts.unpack(record.result_type, record.result)
        raise self.error_for(record)

    def error_for(self, record: Record) -> Exception:
        cause = f" ({record.error})" if record.error else ""
        show = self.command("ops show", record.key)
        if is_handed_on(record):
            return OperationFailed(
                f"{record.key!r} replaced itself, and no outcome of its replacement is known yet. "
                f"Call it again later, or wait for AsyncResult({record.task_id!r}).",
                record.state,
            )
        if record.state is State.OUTCOME_UNKNOWN:
            return OutcomeUnknown(
                f"{record.key!r} may or may not have been applied{cause}. "
                f"Find out, and settle it: {show}"
            )
        if record.state is State.AWAITING_REVIEW:
            review = self.command("reviews show", record.key)
            return OperationFailed(f"{record.key!r} awaits review: {review}", record.state)
        if record.state is State.PENDING and record.waits_for:
            return OperationFailed(f"{record.key!r} waits for {record.waits_for}.", record.state)
        return OperationFailed(
            f"{record.key!r} ended {record.state}{cause}. See: {show}", record.state
        )

    def conflict(
        self,
        first: Record,
        task: str,
        definition: Definition | None,
        differing: list[str] | None,
        call: Call | None = None,
    ) -> KeyConflict:
        """Also logs the conflict, outside any transaction of the caller's."""
        how, advice = "with other arguments", "Use a new key for a new operation"
        if not is_same_task(first, task, definition):
            how = f"for {'a step of ' if first.parent else ''}the task {first.task}"
        elif differing:
            which = f"{', '.join(differing)} differ{'s' * (len(differing) == 1)}"
            if definition and call and retyped(first, definition, call, differing, self._receipts):
                which += " only in type"
                advice = "Pass the same types as the first call did"
            how += f" ({which})"
        with suppress(Unavailable):
            events.append(self._database, "operation.conflict", first.key, {"task": task})
        return KeyConflict(
            f"{first.key!r} was first used {how}.\n{advice}, "
            f"or see the first: {self.command('ops show', first.key)}"
        )
