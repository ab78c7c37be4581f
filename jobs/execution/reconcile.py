"""Asking the outside system what became of an attempt."""

import logging

from ...models import moves, transitions
from ...models.moves import Move
from ...models.operations import Record
from ..base.persistence import persistently
from ..base.text import describe
from ..definitions.policy import Policy
from ..errors import NotApplied
from ..operations import apply, endings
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
    try:
        finding = serve(attempts.context(Claim.of(record, policy)), reconcile)
    except NotApplied as not_applied:
        return endings.after_not_applied(record, policy, endings.classify(not_applied, ()))
    except Exception as error:
        logger.warning("reconcile could not tell about %r: %s", record.key, describe(error))
        return None
    if isinstance(finding, Applied):
        receipt, _ = attempts.receipts.pack(finding.result)
        return moves.confirm(receipt).noting(by="reconcile")
    if finding is not None:
        logger.error(
            "reconcile returned a %s for %r, which counts as 'cannot tell'. "
            "Return Applied(result) or None, or raise NotApplied.",
            type(finding).__name__,
            record.key,
        )
    return None
