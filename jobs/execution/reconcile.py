"""Asking the outside system what became of an attempt."""

import logging
from contextlib import nullcontext
from typing import NamedTuple

from ...models import moves, transitions
from ...models.attempts import Noted
from ...models.moves import Move
from ...models.operations import Record
from ..base import tracing
from ..base.persistence import persistently
from ..base.text import describe
from ..definitions.policy import Policy
from ..errors import NotApplied
from ..operations import apply, attempt_endings, endings
from ..operations.attempt_endings import AttemptEnding
from ..operations.endings import Ending, Failure
from . import spans
from .attempt import Attempts, Body
from .context import Applied, serve
from .receipt import Claim

logger = logging.getLogger("onceproof")


class _Answer(NamedTuple):
    noted: Noted
    to: Move | None = None
    error: Exception | None = None


def ask(
    attempts: Attempts,
    record: Record,
    policy: Policy,
    reconcile: Body,
    headers: tracing.Headers | None = None,
) -> None:
    """Asks once, and records the answer unless the operation has changed meanwhile.

    Whether "not applied" is believed depends on when `record` was read, before the question.
    """
    to = None
    if policy.reconciles:
        with spans.of_reconcile(record, headers) if tracing.is_on() else nullcontext() as span:
            noted, to, error = _ask(attempts, record, policy, reconcile)
            if span and error is not None:
                spans.end_in_error(span, noted, error)
            elif span:
                span.end_as(noted.ending)
        attempts.recorder.note_answer(record, noted)
        if error is not None:
            attempts.recorder.absorb(record, "The reconcile function", error)

    def write() -> None:
        database = attempts.database
        if to is not None:
            apply.move(database, record, to, in_hand=True)
            return
        delay = endings.delay_before_asking_again(record, policy) if policy.reconciles else None
        if moved := transitions.ask_again(database, record, delay, in_hand=True):
            apply.wake_waiters(database, moved)

    persistently(write, record.key)


def _ask(attempts: Attempts, record: Record, policy: Policy, reconcile: Body) -> _Answer:
    number = record.attempt
    try:
        finding = serve(attempts.context(Claim.of(record, policy)), reconcile)
    except NotApplied as not_applied:
        to = endings.after_not_applied(record, policy, endings.classify(not_applied, ()))
        return _Answer(Noted(number, AttemptEnding.NOT_APPLIED.value, describe(not_applied)), to)
    except Exception as error:
        failure = Failure(Ending.ERROR, describe(error), error)
        return _Answer(attempt_endings.noted(number, failure), error=error)
    if isinstance(finding, Applied):
        receipt, _ = attempts.receipts.pack(finding.result)
        to = moves.confirm(receipt).noting(by="reconcile")
        return _Answer(Noted(number, AttemptEnding.APPLIED.value), to)
    mistake = None
    if finding is not None:
        mistake = (
            f"reconcile returned a {type(finding).__name__} for {record.key!r}, which counts as "
            "'cannot tell'. Return Applied(result) or None, or raise NotApplied."
        )
        logger.error("%s", mistake)
    return _Answer(Noted(number, AttemptEnding.CANNOT_TELL.value, mistake))
