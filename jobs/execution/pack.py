"""Operations of one task that run in a row, under one token.

They take their leases together, and each is claimed in the commit of the last one's receipt. So a
job costs one commit, and at most one of them is ever running.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...models import transitions
from ...models.flow.restores import Witness
from ...models.transitions import Following
from ..base.persistence import persistently
from ..definitions.policy import Effect
from ..definitions.task import Definition
from ..liveness.heartbeats import Heartbeats, Hold
from ..liveness.leases import own_token
from ..operations import apply
from .attempt import Attempts
from .claim import Claims, Early
from .delivery import Answer, Delivery
from .fit import digests_here, misfit_of
from .receipt import Claim, Returned, Written


class Member(NamedTuple):
    key: str
    task_id: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_withdrawn: bool = False


class Pack:
    """Each member goes through the guard in its turn. Call `close` however that ends."""

    def __init__(
        self,
        attempts: Attempts,
        claims: Claims,
        heartbeats: Heartbeats,
        definition: Definition,
        members: Sequence[Member],
        token: str,
        goes_on_at_once: Callable[[], bool],
    ) -> None:
        self._attempts = attempts
        self._claims = claims
        self._heartbeats = heartbeats
        self._definition = definition
        self._members = members
        self._places = {member.key: place for place, member in enumerate(members)}
        self._goes_on_at_once = goes_on_at_once
        # Other effects write their receipts together with more.
        self._claims_early = definition.policy.effect in (
            Effect.AT_MOST_ONCE,
            Effect.IDEMPOTENT,
        ) and (definition.runs_in_a_row or not definition.is_gated)
        self._unbegun = heartbeats.take_for_pack(list(self._places), own_token(token))
        self._early: dict[str, Early] = {}
        self._early_holds: dict[str, Hold] = {}

    def hold(self, key: str) -> Hold:
        """Only the lease of a member that has its turn is renewed. The rest may be handed back."""
        if hold := self._early_holds.pop(key, None):
            return hold
        if self._leases_are_stale():
            rest = [member.key for member in self._members[self._places[key] :]]
            self._unbegun = self._heartbeats.take_for_pack(rest, self._unbegun.token)
        hold = self._unbegun.part_with(key)
        self._heartbeats.keep(hold)
        return hold

    def claim(self, delivery: Delivery, hold: Hold) -> Claim | Answer:
        entry = self._claims.make(delivery, hold, self._early.get(delivery.key))
        self._early.pop(delivery.key, None)
        if isinstance(entry, Answer) or delivery.is_followed or not self._claims_early:
            return entry
        return entry._replace(write_and_go_on=partial(self._write_and_go_on, delivery))

    @property
    def has_claimed_next(self) -> bool:
        return bool(self._early)

    def close(self) -> None:
        """A member that was claimed and has not begun goes back, with nothing spent."""
        for hold in (*self._early_holds.values(), self._unbegun):
            self._heartbeats.let_go(hold)
        for key in self._early:
            database, token = self._attempts.database, self._unbegun.token
            persistently(partial(apply.give_back, database, token, {key}), key)

    def _leases_are_stale(self) -> bool:
        return time.monotonic() - self._unbegun.since > self._claims.ttl / 4

    def _write_and_go_on(
        self, delivery: Delivery, claim: Claim, returned: Returned
    ) -> Written | None:
        database, definition = self._attempts.database, self._definition
        following = self._following(claim.key)
        if following is None:
            return self._attempts.recorder.write_receipt(database, claim, returned)
        key, asked_at = following.key, time.monotonic()
        self._early_holds[key] = self.hold(key)
        self._early[key] = Early(None, asked_at)  # in case the answer is lost
        written, claimed = transitions.write_receipt_and_claim(
            database,
            claim.key,
            returned.receipt,
            self._claims.claimant(delivery, claim.token),
            definition.name,
            following,
            passes_seat=definition.runs_in_a_row,
        )
        if claimed is None:
            del self._early[key]
            return written
        generation, at = claimed
        self._early[key] = Early(Claim(key, claim.token, claim.policy, 1, 0, generation), asked_at)
        if not definition.may_repeat:
            self._claims.witnesses.get().latest = Witness(key, 1, at)
        return written

    def _following(self, key: str) -> Following | None:
        """The next member, if it has its lease and nothing here speaks against its claim."""
        place, definition = self._places[key] + 1, self._definition
        if place == len(self._members) or self._leases_are_stale() or not self._goes_on_at_once():
            return None
        key, task_id, args, kwargs, is_withdrawn = self._members[place]
        if is_withdrawn or key not in self._unbegun.keys or misfit_of(definition, args, kwargs):
            return None
        return Following(key, task_id, digests_here(definition, args, kwargs))
