"""A pack whose members share their commits, as they are safe to repeat and nobody awaits them.

One statement writes the receipts of the last few, and claims as many as should be done in a moment.
If the process dies or is held up, its worker's main process writes the receipts that it has left,
and gives back the claims. If the whole worker dies, those members run again, with no retry spent.
"""

import time
from functools import partial
from typing import Any

from ...models import pack_transitions
from ...models.pack_transitions import Following
from ...models.payload import Payload
from ..base.persistence import persistently
from ..definitions.policy import Effect
from ..definitions.task import Definition
from ..liveness.heartbeats import Hold
from ..liveness.leases import shared_token
from .claim import Early
from .pack import Pack
from .receipt import Claim, Returned, Written
from .trail import NOBODY_TO_WAKE

_STRIDE = 0.02  # seconds of work that are claimed together
_STALE_AFTER = 0.05
_AMPLE_WINDOW = 3600.0
_LONGEST_RECEIPT = 500  # that waits: each goes to the main process too


def may_share_commits(definition: Definition) -> bool:
    """Not where a member that a crash has put in doubt might get no further run."""
    policy = definition.policy
    is_free = policy.max_retries != 0 and (policy.key_window or _AMPLE_WINDOW) >= _AMPLE_WINDOW
    return policy.effect is Effect.IDEMPOTENT and is_free and not definition.is_gated


class SharingPack(Pack):
    _new_token = staticmethod(shared_token)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stride_began = 0.0
        self._turns = 0  # in this stride
        self._goes_well = False  # the last member succeeded

    def unwritten_receipt(self, key: str) -> Payload | None:
        return self.trail.receipt_of(key)

    def _write_and_go_on(self, hold: Hold, claim: Claim, returned: Returned) -> Written | None:
        self._goes_well = True
        if len(returned.receipt.text) > _LONGEST_RECEIPT or self._leases_are_stale():
            return self._attempts.recorder.write_receipt(self._attempts.database, claim, returned)
        self.trail.add(claim, returned, hold)
        return NOBODY_TO_WAKE

    def _before_turn(self, key: str, hold: Hold) -> None:
        lasted = max(time.monotonic() - self._stride_began, 1e-6)
        went_well, self._goes_well = self._goes_well, False
        if self._early and went_well and lasted <= _STALE_AFTER:
            self._turns += 1
            return
        if self._early:
            self._settle()
            self._give_back_the_hindered(key)
        elif went_well or self.trail:
            self._exchange(self._stride_from(key, hold, int(_STRIDE / lasted * self._turns)))
        self._stride_began, self._turns = time.monotonic(), 1

    def _settle(self) -> None:
        if self.trail:
            self._exchange([])

    def _stride_from(self, key: str, hold: Hold, count: int) -> list[Following]:
        place, leased = self._places[key], hold.keys | self._unbegun.keys
        members = self._members[place : place + (max(count, 1) if self._goes_on_at_once() else 1)]
        return [it for m in members if m.key in leased and (it := self._as_following(m))]

    def _exchange(self, following: list[Following]) -> None:
        # One that is not claimed now may have been by a try whose answer was lost. A look tells.
        self._early.update(
            dict.fromkeys((it.key for it in following), Early(None, time.monotonic()))
        )
        receipts = self.trail.receipts()
        write = partial(
            pack_transitions.write_receipts_and_claim,
            self._attempts.database,
            receipts,
            self._claimant,
            self._definition.name,
            following,
        )
        turnover = persistently(write, min(receipts, default=self._members[0].key))
        self._note_claims(turnover)
        self.trail.settle(turnover.written)

    def _give_back_the_hindered(self, key: str) -> None:
        """Since their claims, a cancel may have come, or a gate may have closed."""
        database, task = self._attempts.database, self._definition.name
        ask = partial(pack_transitions.unhindered, database, self._early, self._token, task)
        self._give_back(self._early.keys() - persistently(ask, key))
