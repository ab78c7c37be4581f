"""Asking the outside system what became of an attempt."""

import logging

from ...models import moves, transitions
from ...models.attempts import Noted
from ...models.moves import Move
from ...models.operations import Record
from ..base.persistence import persistently
from ..base.text import describe
from ..definitions.policy import Policy
from ..errors import NotApplied
from ..operations import apply, attempt_endings, endings
from ..operations.attempt_endings import AttemptEnding
from ..operations.endings import Ending, Failure
from .attempt import Attempts, Body
from .context import Applied, serve
from .receipt import Claim

logger = logging.getLogger("onceproof")


def ask(attempts: Attempts, record: Record, policy: Policy, reconcile: Body) -> None:
    """Asks once, and records the answer unless the operation has changed meanwhile.

    Whether "not applied" is believed depends on when `record` was read, before the question.
    """
    to = _ask(attempts, record, policy, reconcile) if policy.reconciles else None

    def write() -> None:
        database = attempts.database
        if to is not None:
            apply.move(database, record, to, in_hand=True)
            return
        delay = endings.delay_before_asking_again(record, policy) if policy.reconciles else None
        if moved := transitions.ask_again(database, record, delay, in_hand=True):
            apply.wake_waiters(database, moved)

    persistently(write, record.key)


def _ask(attempts: Attempts, record: Record, policy: Policy, reconcile: Body) -> Move | None:
    recorder = attempts.recorder

    def note(ending: AttemptEnding, error: str | None = None) -> None:
        recorder.note_answer(record, Noted(record.attempt, ending.value, error))

    try:
        finding = serve(attempts.context(Claim.of(record, policy)), reconcile)
    except NotApplied as not_applied:
        note(AttemptEnding.NOT_APPLIED, describe(not_applied))
        return endings.after_not_applied(record, policy, endings.classify(not_applied, ()))
    except Exception as error:
        failure = Failure(Ending.ERROR, describe(error), error)
        recorder.note_answer(record, attempt_endings.noted(record.attempt, failure))
        recorder.absorb(record, "The reconcile function", error)
        return None
    if isinstance(finding, Applied):
        note(AttemptEnding.APPLIED)
        receipt, _ = attempts.receipts.pack(finding.result)
        return moves.confirm(receipt).noting(by="reconcile")
    mistake = None
    if finding is not None:
        mistake = (
            f"reconcile returned a {type(finding).__name__} for {record.key!r}, which counts as "
            "'cannot tell'. Return Applied(result) or None, or raise NotApplied."
        )
        logger.error("%s", mistake)
    note(AttemptEnding.CANNOT_TELL, mistake)
    return None
