"""Operations, groups, events and reviews as callers see them."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from ..models.states import State
from .base.codec import OMITTED, Receipts
from .definitions.keys import idempotency_key

if TYPE_CHECKING:
    from ..models.joins import Join
    from ..models.operations import Record
    from ..models.outlines import Outline

# In a snapshot that a change returns. Finding out more would cost every sender two statements.
UNEXAMINED = "It waits for its turn. once.operations.get() says more."
LEFT_OUT = {OMITTED: "it is too large for a list"}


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
    waits_for: str | None = field(default=None, compare=False)  # it says nothing of the row


def snapshot(record: "Record", receipts: Receipts, waits_for: str | None = None) -> Operation:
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
        waits_for=(waits_for or UNEXAMINED) if record.state is State.PENDING else None,
    )


def listed(outline: "Outline", receipts: Receipts) -> Operation:
    """With `LEFT_OUT` in place of large arguments or a large result."""
    record, arguments_left, result_left = outline
    if arguments_left:
        record = record._replace(arguments=None)
    if result_left:
        record = record._replace(result=None)
    operation = snapshot(record, receipts)
    if arguments_left:
        operation = replace(operation, kwargs=dict(LEFT_OUT))
    return replace(operation, result=dict(LEFT_OUT)) if result_left else operation


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    number: int
    worker: str | None  # host:pid
    started_at: datetime
    ended_at: datetime | None = None  # these two are None while it runs
    ending: str | None = None
    error: str | None = None
    traceback: str | None = None
    is_reconcile: bool = False  # `reconcile` was asked about the attempt with this number


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    key: str
    counts: dict[str, int]  # has every state
    total: int
    ended: int  # how many; one whose outcome is unknown has not
    closed: bool  # a call has given `then`
    then_key: str | None  # of that operation, once it is recorded
    created_at: datetime


def group_of(join: "Join") -> Group:
    return Group(
        key=join.id.partition(":")[2],
        counts={state.value: join.counts.get(state, 0) for state in State},
        total=join.total,
        ended=join.ended,
        closed=join.closed_at is not None,
        then_key=join.follower,
        created_at=join.created_at,
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    cursor: int
    type: str
    key: str
    at: datetime
    data: dict[str, Any]


def event_of(row: tuple[Any, ...]) -> Event:
    return Event(cursor=row[0], type=row[1], key=row[2], at=row[3], data=json.loads(row[4]))


def as_plain_data(event: Event) -> dict[str, Any]:
    return {
        "cursor": event.cursor,
        "type": event.type,
        "key": event.key,
        "at": event.at.isoformat(),
        "data": event.data,
    }


ReviewKind = Literal["operation", "todo"]
ReviewState = Literal["open", "approved", "denied", "superseded", "expired"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Review:
    key: str
    version: int
    kind: ReviewKind
    state: ReviewState
    subject: str
    opened_at: datetime
    expires_at: datetime | None
    decided_at: datetime | None
    decided_by: str | None
    reason: str | None  # why it was denied, sent back or opened again


@dataclass(frozen=True, slots=True, kw_only=True)
class ReviewTokens:
    approve: str = field(repr=False)
    deny: str = field(repr=False)
