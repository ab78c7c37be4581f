"""An operation as callers see it."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ...models.states import State
from ..codec import OMITTED, Receipts
from .keys import idempotency_key

if TYPE_CHECKING:
    from ...models.operations import Record


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    key: str
    task: str
    task_id: str
    args: list[Any]
    kwargs: dict[str, Any]
    state: State
    attempt: int
    revision: int
    idempotency_key: str
    result: Any
    error: str | None
    maybe_applied: bool
    created_at: datetime
    updated_at: datetime
    created: bool = False


def snapshot(record: "Record", receipts: Receipts) -> Operation:
    arguments = receipts.arguments(record.arguments_type, record.arguments)
    if arguments is None and record.arguments is not None:
        arguments = [], {OMITTED: f"{record.arguments_type} cannot be read here"}
    args, kwargs = arguments or ([], {})
    return Operation(
        key=record.key,
        task=record.task,
        task_id=record.task_id,
        args=args,
        kwargs=kwargs,
        state=record.state,
        attempt=record.attempt,
        revision=record.revision,
        idempotency_key=idempotency_key(record.key, record.generation),
        result=receipts.unpack(record.result_type, record.result),
        error=record.error,
        maybe_applied=record.maybe_applied,
        created_at=record.created_at,
        updated_at=record.updated_at,
    )
