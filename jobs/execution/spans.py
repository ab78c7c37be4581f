"""The spans of attempts, steps and `reconcile`. They hold no argument and no result."""

from ...models.attempts import Noted
from ...models.operations import Record
from ..base.tracing import Headers, Span
from ..operations import attempt_endings
from ..operations.attempt_endings import AttemptEnding
from ..operations.endings import Ending, Failure
from .delivery import Delivery
from .receipt import Claim, Returned


def of_attempt(claim: Claim, delivery: Delivery | None) -> Span:
    """A step has no delivery, and comes under the attempt that runs it."""
    about = {"onceproof.key": claim.key, "onceproof.attempt": claim.attempt}
    if delivery is None:
        return Span(f"step {claim.key.removeprefix(f'{claim.parent}#')}", about, None)
    task = delivery.definition.name
    about |= {"onceproof.task": task, "messaging.message.id": delivery.task_id}
    return Span(f"attempt {task}", about, delivery.headers)


def of_reconcile(record: Record, headers: Headers | None) -> Span:
    about = {
        "onceproof.key": record.key,
        "onceproof.attempt": record.attempt,
        "onceproof.task": record.task,
    }
    return Span(f"reconcile {record.task}", about, headers)


def end_attempt(span: Span, claim: Claim, result: Returned | Failure) -> None:
    if isinstance(result, Returned):
        span.end_as(AttemptEnding.SUCCEEDED.value)
    elif result.ending in (Ending.SUSPENDED, Ending.UNDONE):
        span.end_as(result.ending.value)
    else:
        noted = attempt_endings.noted(claim.attempt, result, claim.policy.effect)
        end_in_error(span, noted, result.error)


def end_in_error(span: Span, it: Noted, error: BaseException | None) -> None:
    span.end_as(it.ending)
    span.fail(it.ending if error is None else type(error).__name__, it.error or "", it.traceback)
