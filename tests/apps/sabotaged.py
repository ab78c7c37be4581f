"""`apps.fragile` with the safeguard that TAKEN_OUT names cut out of its statement."""

import os

from apps.fragile import app
from onceproof.models import outbox_relay, transitions
from onceproof.models.postgres.statement import Statement

__all__ = ["app"]

SAFEGUARDS = {
    "fence": (transitions, "_RECEIPT_IN_TRANSACTION", transitions.FENCE, "true"),
    "claim's guard": (transitions, "_CLAIM_FIRST", transitions.UNTOUCHED, "true"),
    "second publish": (outbox_relay, "_RESEND_ABANDONED", "WHERE state = 'taken'", "WHERE false"),
}

module, name, safeguard, instead = SAFEGUARDS[os.environ["TAKEN_OUT"]]
sql = getattr(module, name)._sql
assert safeguard in sql, f"{name} has changed, so nothing would be taken out"
setattr(module, name, Statement(sql.replace(safeguard, instead)))
