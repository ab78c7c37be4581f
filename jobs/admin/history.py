"""All that is known about one operation, and what a person can do about it."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from ...models import operations, outlines, reviews, waits
from ...models.admin import search
from ...models.admin.search import Waiting
from ...models.pipelines import runs
from ...models.postgres.statement import Executor
from ...models.reviews import ReviewRecord
from ...models.states import State
from ...models.waits import Kind, Wait
from ..base.codec import Receipts
from ..definitions.keys import stored_key
from ..definitions.policy import Policy, stored_policy
from ..errors import NotFound
from ..operations.apply import has_steps
from ..snapshots import LEFT_OUT, Event, Operation, event_of, listed, snapshot
from . import reasons, workflows
from .choices import Case
from .operations import may_be_forgotten
from .secret_arguments import SecretArguments
from .workflows import Workflow

_EVENTS_TOLD = 200
_MESSAGES_TOLD = 50


@dataclass(frozen=True, kw_only=True)
class History:
    operation: Operation
    policy: Policy | None  # None until a worker has claimed it
    parent: str | None
    todo: str | None  # the key of the todo whose step it is
    steps: list[Operation]  # without large results
    events: list[Event]  # the latest, oldest first; a very new one has no real cursor yet
    earlier_events: int
    reviews: list[ReviewRecord]
    messages: list[Waiting]
    due_at: datetime | None  # its next attempt, or the next question to `reconcile`
    cancel_requested: bool
    is_erased: bool
    # Any of: applied, not_applied, run_again, reconcile, retry, signal, cancel, review, forget.
    actions: list[str]
    case: Case
    workflow: Workflow | None

    @property
    def distinct_actions(self) -> list[str]:
        """For a failed undo, `retry` is another word for `run_again`."""
        return [it for it in self.actions if it != "retry" or "run_again" not in self.actions]

    @property
    def error_label(self) -> str:
        """What a person decided, or the clock, is no error."""
        was_withdrawn = self.operation.state in (State.DENIED, State.CANCELLED, State.EXPIRED)
        return "Reason" if was_withdrawn else "Error"

    @property
    def meaning(self) -> str | None:
        return self.operation.waits_for or workflows.meaning(self.case)


def tell(
    executor: Executor, receipts: Receipts, secrets: SecretArguments, key: str, silence: float
) -> History:
    record = operations.read(executor, stored_key(key))
    if record is None:
        raise NotFound(f"No operation has the key {key!r}.")
    whole = (record.parent and operations.read(executor, record.parent)) or record
    steps = outlines.steps(executor, key)
    events, total = search.latest_events(executor, key, _EVENTS_TOLD)
    why = reasons.waits_for(executor, [record, *(step.record for step in steps)], silence)
    itself = snapshot(record, receipts, why.get(record.key))
    operation, *its_steps = secrets.hide(
        [
            itself,
            *(replace(listed(it, receipts), waits_for=why.get(it.record.key)) for it in steps),
        ],
        itself if whole is record else snapshot(whole, receipts),
    )
    case = Case(record, whole, [step.record for step in steps], may_be_forgotten(executor, record))
    # A signal may come before any worker has said that this is a workflow.
    its_waits = waits.of(executor, key) if has_steps(record) or record.policy is None else []
    signals = {it.name: signal_data(receipts, it) for it in its_waits if it.kind == Kind.SIGNAL}
    data = dict(zip(signals, secrets.hide_in(list(signals.values()), itself), strict=True))
    is_workflow = has_steps(record) or bool(its_waits or steps)
    run = runs.read(executor, case.run_id) if case.run_id else None
    return History(
        operation=operation,
        policy=stored_policy(record.policy) if record.policy else None,
        parent=record.parent,
        todo=run[1].key if run else None,
        steps=its_steps,
        events=[event_of(row) for row in events],
        earlier_events=total - len(events),
        reviews=[each for each in reviews.history(executor, key) if each.kind == "operation"],
        messages=search.messages(executor, key, _MESSAGES_TOLD),
        due_at=reasons.due_at(record),
        cancel_requested=record.cancel_requested,
        is_erased=whole.arguments is None,
        actions=case.actions,
        case=case,
        workflow=workflows.workflow_of(case, its_waits, data) if is_workflow else None,
    )


def signal_data(receipts: Receipts, wait: Wait) -> Any:
    is_large = wait.data is None and wait.data_type is not None
    return dict(LEFT_OUT) if is_large else receipts.unpack(wait.data_type, wait.data)
