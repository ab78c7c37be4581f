"""Operations of one task that run in a row, under one token.

They take their leases together, and each is claimed in the commit of the last one's receipt. So a
job costs one commit, and at most one of them is ever running.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ...models import pack_transitions
from ...models.flow.restores import Witness
from ...models.pack_transitions import Following, Turnover
from ...models.payload import Payload
from ..base.persistence import persistently
from ..definitions.policy import Effect
from ..definitions.task import Definition
from ..errors import Unavailable
from ..liveness.heartbeats import Heartbeats, Hold
from ..liveness.leases import own_token
from ..operations import apply
from .attempt import Attempts
from .claim import Claims, Early
from .delivery import Answer, Delivery
from .fit import digests_here, misfit_of
from .receipt import Claim, Returned, Written
from .trail import NOBODY_TO_WAKE, Trail


class Member(NamedTuple):
    key: str
    task_id: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_withdrawn: bool = False


class Pack:
    """Each member goes through the guard in its turn. Call `close` however that ends.

    With `may_trail`, none of the app's code runs between two bodies. Celery then goes from one to
    the next while Postgres commits, and whatever it would store waits in the `trail`.
    """

    _new_token = staticmethod(own_token)

    def __init__(
        self,
        attempts: Attempts,
        claims: Claims,
        heartbeats: Heartbeats,
        definition: Definition,
        members: Sequence[Member],
        token: str,
        goes_on_at_once: Callable[[], bool],
        *,
        may_trail: bool = False,
        before_body: Callable[[], None] = lambda: None,
    ) -> None:
        self.trail = Trail(attempts.recorder, heartbeats)
        self._attempts = attempts
        self._claims = claims
        self._heartbeats = heartbeats
        self._definition = definition
        self._members = members
        self._places = {member.key: place for place, member in enumerate(members)}
        self._goes_on_at_once = goes_on_at_once
        self._may_trail = may_trail
        self._before_body = before_body
        # Other effects write their receipts together with more.
        self._claims_early = definition.policy.effect in (
            Effect.AT_MOST_ONCE,
            Effect.IDEMPOTENT,
        ) and (definition.runs_in_a_row or not definition.is_gated)
        self._token = self._new_token(token)
        self._claimant = claims.claimant(definition, self._token)
        self._unbegun = heartbeats.take_for_pack(list(self._places), self._token)
        self._early: dict[str, Early] = {}
        self._early_holds: dict[str, Hold] = {}
        self._reply: Callable[[], Turnover] | None = None  # to a statement that is on its way

    @property
    def claims_ahead(self) -> int:
        return len(self._early)

    def has_claimed_ahead(self, key: str) -> bool:
        return key in self._early

    def unwritten_receipt(self, _key: str) -> Payload | None:
        """One that Postgres has not been sent, and that another process may have to write."""
        return None

    def hold(self, key: str) -> Hold:
        """Only the lease of a member that has its turn is renewed. The rest may be handed back."""
        if hold := self._early_holds.pop(key, None):
            return hold
        if self._leases_are_stale():
            rest = [member.key for member in self._members[self._places[key] :]]
            self._unbegun = self._heartbeats.take_for_pack(rest, self._token)
        hold = self._unbegun.part_with(key)
        self._heartbeats.keep(hold)
        return hold

    def claim(self, delivery: Delivery, hold: Hold) -> Claim | Answer:
        try:
            self._before_turn(delivery.key, hold)
            entry = self._claims.make(delivery, hold, self._early.get(delivery.key))
        finally:
            self._before_body()
        self._early.pop(delivery.key, None)
        if isinstance(entry, Answer) or delivery.is_followed or not self._claims_early:
            return entry
        return entry._replace(write_and_go_on=partial(self._write_and_go_on, hold))

    def close(self) -> None:
        """A member that was claimed and has not begun goes back, with nothing spent."""
        try:
            self._settle()
        finally:
            self.trail.abandon()
            for hold in (*self._early_holds.values(), self._unbegun):
                self._heartbeats.let_go(hold)
        self._give_back(set(self._early))

    def _before_turn(self, _key: str, _hold: Hold) -> None:
        self._settle()

    def _settle(self) -> None:
        reply, self._reply = self._reply, None
        written = {}
        if reply:
            with suppress(Unavailable):  # the receipt is then written again, or found
                written = self._take(reply())
        self.trail.settle(written)

    def _give_back(self, keys: Collection[str]) -> None:
        if keys:
            give_back = partial(apply.give_back, self._attempts.database, self._token, keys)
            persistently(give_back, min(keys))
        for key in keys:
            del self._early[key]

    def _leases_are_stale(self) -> bool:
        return time.monotonic() - self._unbegun.since > self._claims.ttl / 4

    def _write_and_go_on(self, hold: Hold, claim: Claim, returned: Returned) -> Written | None:
        database, definition = self._attempts.database, self._definition
        following = self._next_after(claim.key)
        if following is None:
            return self._attempts.recorder.write_receipt(database, claim, returned)
        self._early_holds[following.key] = self.hold(following.key)
        self._early[following.key] = Early(None, time.monotonic())  # in case the answer is lost
        reply = pack_transitions.start_receipt_and_claim(
            database,
            claim.key,
            returned.receipt,
            self._claimant,
            definition.name,
            following,
            passes_seat=definition.runs_in_a_row,
        )
        if not self._may_trail or claim.is_watched:  # the breaker needs a connection
            return self._take(reply()).get(claim.key)
        self._reply = reply
        self.trail.add(claim, returned, hold)
        return NOBODY_TO_WAKE

    def _take(self, turnover: Turnover) -> pack_transitions.Written:
        self._note_claims(turnover)
        if turnover.written and not turnover.claimed:
            self._early.clear()
        return turnover.written

    def _note_claims(self, turnover: Turnover) -> None:
        policy = self._definition.policy
        for key, generation in turnover.claimed.items():
            claim = Claim(key, self._token, policy, 1, 0, generation)
            self._early[key] = Early(claim, self._early[key].asked_at)
            if not self._definition.may_repeat:
                self._claims.witnesses.get().latest = Witness(key, 1, turnover.at)

    def _next_after(self, key: str) -> Following | None:
        place = self._places[key] + 1
        if place == len(self._members) or self._leases_are_stale() or not self._goes_on_at_once():
            return None
        member = self._members[place]
        return self._as_following(member) if member.key in self._unbegun.keys else None

    def _as_following(self, member: Member) -> Following | None:
        """None if anything here speaks against its claim."""
        key, task_id, args, kwargs, is_withdrawn = member
        if is_withdrawn or misfit_of(self._definition, args, kwargs):
            return None
        return Following(key, task_id, digests_here(self._definition, args, kwargs))
