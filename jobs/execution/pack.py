"""Operations of one task that came in one message. They share a token, a claim and a receipt."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial

from ...models import operations
from ...models.slices import SLICE_BYTES
from ..base.persistence import persistently
from ..definitions.policy import Effect
from ..liveness.heartbeats import Hold
from ..liveness.leases import own_token
from .delivery import Answer, Delivery
from .guard import Guard
from .receipt import Claim, Ended, Returned

Answered = tuple[Delivery, Answer]


def run_pack(guard: Guard, members: Sequence[Delivery]) -> Generator[Answered, None, None]:
    """Gives each answer as soon as it is recorded, so that large results do not pile up.

    A member that is not free takes the path of one that came alone.
    """
    heartbeats = guard.heartbeats.get()
    hold = heartbeats.take([member.key for member in members], own_token(members[0].token))
    answered, succeeded = set(), []
    try:
        claims = guard.claims.make_together(members, hold)
        claimed = [member for member in members if member.key in claims]
        with closing(_run_claimed(guard, claimed, claims, hold)) as answers:
            for member, answer in answers:
                answered.add(member.key)
                if answer.is_plain_success:
                    succeeded.append(member.key)
                yield member, answer
        for member in members:
            if member.key not in answered:
                yield member, guard.run_leased(member, hold)
    finally:
        heartbeats.let_go(hold, succeeded=succeeded)


def _run_claimed(
    guard: Guard, members: Sequence[Delivery], claims: dict[str, Claim], hold: Hold
) -> Generator[Answered, None, None]:
    unwritten = _Unwritten(guard, claims)
    try:
        for member in _while_held(guard, members, hold):
            claim = claims[member.key]
            if claim.policy.effect is not Effect.IDEMPOTENT:  # these write their own receipts
                yield member, guard.run_leased(member, hold, claim)
                continue
            work = guard.work(member, claim)
            result = guard.attempts.open(claim, work).run()
            if isinstance(result, Returned):
                yield from unwritten.add(member, result)
            else:
                ended = guard.attempts.recorder.fail(claim, result)
                guard.tell_breaker(member, claim, work, ended)
                yield member, guard.answers.after_attempt(member, ended)
    finally:
        rest = unwritten.write()
    yield from rest


class _Unwritten:
    """Receipts that wait to share a statement."""

    def __init__(self, guard: Guard, claims: dict[str, Claim]) -> None:
        self._guard, self._claims = guard, claims
        self._waiting: list[tuple[Delivery, Returned]] = []
        self._bytes = 0

    def add(self, member: Delivery, returned: Returned) -> Iterator[Answered]:
        """Writes those before it, if there is no room for this one."""
        size = len(returned.receipt.text)
        written = self.write() if self._bytes + size > SLICE_BYTES else iter(())
        self._waiting.append((member, returned))
        self._bytes += size
        return written

    def write(self) -> Iterator[Answered]:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        returns = {member.key: returned for member, returned in waiting}
        outcomes = self._guard.attempts.recorder.succeed_together(self._claims, returns)
        return (self._answer(member, outcomes[member.key]) for member, _ in waiting)

    def _answer(self, member: Delivery, outcome: Returned | Ended) -> Answered:
        self._guard.attempts.reached("recorded", member.key)
        return member, self._guard.answers.after_attempt(member, outcome)


def _while_held(guard: Guard, members: Sequence[Delivery], hold: Hold) -> Iterator[Delivery]:
    """Leaves out members that were given up while this process was frozen or cut off."""
    held, seen_at = {member.key for member in members}, hold.since
    for member in members:
        if time.monotonic() - seen_at > guard.claims.ttl / 2:
            claimed = partial(operations.claimed_with, guard.attempts.database, hold.token)
            held = {record.key for record in persistently(claimed, member.key)}
            seen_at = time.monotonic()
        if member.key in held:
            yield member
