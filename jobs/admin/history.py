"""All that is known about one operation, and what a person can do about it."""

from dataclasses import dataclass
from datetime import datetime

from ...models import operations, outlines, reviews
from ...models.admin import search
from ...models.admin.search import Waiting
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.reviews import ReviewRecord
from ...models.states import LIVE_STATES, State
from ..base.codec import Receipts
from ..definitions.keys import stored_key
from ..definitions.policy import Policy, stored_policy
from ..errors import NotFound
from ..snapshots import Event, Operation, event_of, listed, snapshot
from .secret_arguments import SecretArguments

_EVENTS_TOLD = 200
_MESSAGES_TOLD = 50


@dataclass(frozen=True, kw_only=True)
class History:
    operation: Operation
    policy: Policy | None  # None until a worker has claimed it
    parent: str | None
    steps: list[Operation]  # without large results
    events: list[Event]  # the latest, oldest first; a very new one has no real cursor yet
    earlier_events: int
    reviews: list[ReviewRecord]
    messages: list[Waiting]
    due_at: datetime | None  # its next attempt, or the next question to `reconcile`
    cancel_requested: bool
    is_erased: bool
    # Any of: applied, not_applied, run_again, reconcile, retry, cancel, review, forget.
    actions: list[str]

    @property
    def unknown_steps(self) -> list[Operation]:
        """These are settled in its place."""
        return [step for step in self.steps if step.state is State.OUTCOME_UNKNOWN]


def tell(executor: Executor, receipts: Receipts, secrets: SecretArguments, key: str) -> History:
    record = operations.read(executor, stored_key(key))
    if record is None:
        raise NotFound(f"No operation has the key {key!r}.")
    whole = (record.parent and operations.read(executor, record.parent)) or record
    steps = outlines.steps(executor, key)
    events, total = search.latest_events(executor, key, _EVENTS_TOLD)
    itself = snapshot(record, receipts)
    operation, *its_steps = secrets.hide(
        [itself, *(listed(step, receipts) for step in steps)],
        itself if whole is record else snapshot(whole, receipts),
    )
    return History(
        operation=operation,
        policy=stored_policy(record.policy) if record.policy else None,
        parent=record.parent,
        steps=its_steps,
        events=[event_of(row) for row in events],
        earlier_events=total - len(events),
        reviews=[each for each in reviews.history(executor, key) if each.kind == "operation"],
        messages=search.messages(executor, key, _MESSAGES_TOLD),
        due_at=record.due_at,
        cancel_requested=record.cancel_requested,
        is_erased=whole.arguments is None,
        actions=actions_for(record, whole, [step.record for step in steps]),
    )


def actions_for(record: Record, whole: Record, steps: list[Record]) -> list[str]:
    """`whole` is the operation itself, or a step's parent."""
    can_run, is_step = whole.arguments is not None, record.parent is not None
    is_unknown = record.state is State.OUTCOME_UNKNOWN
    can_settle = is_unknown and not any(step.state is State.OUTCOME_UNKNOWN for step in steps)
    allowed = {
        "applied": can_settle,
        "not_applied": can_settle,
        "run_again": can_settle and can_run,
        "reconcile": can_settle and can_run and stored_policy(record.policy).reconciles,
        "retry": record.state is State.FAILED and can_run and not is_step,
        "review": record.state is State.AWAITING_REVIEW,
        "cancel": record.state in LIVE_STATES and not is_step and not record.cancel_requested,
        "forget": record.is_concluded and not is_unknown and can_run and not is_step,
    }
    return [action for action, is_allowed in allowed.items() if is_allowed]
