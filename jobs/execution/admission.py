"""What a delivery may do about the operation that it finds. A pure rule, with no I/O."""

from enum import Enum, auto

from ...models.operations import Record
from ...models.states import State
from .delivery import Mode


class Admission(Enum):
    GO_ON = auto()  # its own claim, whose acknowledgement was lost
    ANSWER = auto()
    DROP = auto()
    PARK = auto()
    WITHDRAW = auto()
    WAIT = auto()
    BEGIN = auto()  # an attempt, or a question to `reconcile`


def admit(
    record: Record, task_id: str, token: str, mode: Mode, withdrawn: State | None
) -> Admission:
    is_first_caller = record.task_id == task_id
    if record.state is State.RUNNING and record.claim == token:
        return Admission.GO_ON
    if withdrawn and not is_first_caller:
        return Admission.DROP
    if record.is_concluded:
        return Admission.ANSWER
    # The first caller's message is safe in the outbox, so no other needs to run the operation.
    if mode is Mode.WORKER and not is_first_caller:
        return Admission.PARK
    if withdrawn and not (record.overruled or record.cancel_requested or record.undoing):
        # An expiry only says that it is too late to start.
        has_started = record.state in (State.RUNNING, State.OUTCOME_UNKNOWN)
        if withdrawn is State.CANCELLED or not (has_started or record.waits_for is not None):
            return Admission.WITHDRAW
    is_eager_retry = mode is Mode.EAGER and is_first_caller and record.state is State.PENDING
    if not (record.is_due or is_eager_retry):
        return Admission.WAIT
    return Admission.BEGIN
