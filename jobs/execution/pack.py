"""Operations of one task that came in one message. They share a token, a claim and a receipt."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from ...models import operations
from ..base.persistence import persistently
from ..definitions.policy import Effect
from ..liveness.heartbeats import Hold
from ..liveness.leases import own_token
from .delivery import Answer, Delivery
from .guard import Guard
from .receipt import Claim, Returned


def run_pack(guard: Guard, members: Sequence[Delivery]) -> list[Answer]:
    """A member that is not free takes the path of one that came alone."""
    heartbeats = guard.heartbeats.get()
    hold = heartbeats.take([member.key for member in members], own_token(members[0].token))
    answers: dict[str, Answer] = {}
    try:
        claims = guard.claims.make_together(members, hold)
        answers = _run_claimed(guard, [m for m in members if m.key in claims], claims, hold)
        return [answers.get(member.key) or guard.run_leased(member, hold) for member in members]
    finally:
        succeeded = [key for key, answer in answers.items() if answer.is_plain_success]
        heartbeats.let_go(hold, succeeded=succeeded)


def _run_claimed(
    guard: Guard, members: Sequence[Delivery], claims: dict[str, Claim], hold: Hold
) -> dict[str, Answer]:
    answers: dict[str, Answer] = {}
    unwritten: dict[str, Returned] = {}
    recorder = guard.attempts.recorder
    try:
        for member in _while_held(guard, members, hold):
            claim = claims[member.key]
            if claim.policy.effect is not Effect.IDEMPOTENT:  # these write their own receipts
                answers[member.key] = guard.run_leased(member, hold, claim)
                continue
            result = guard.attempts.open(claim, guard.work(member, claim)).run()
            if isinstance(result, Returned):
                unwritten[member.key] = result
            else:
                ended = recorder.fail(claim, result)
                answers[member.key] = guard.answers.after_attempt(member, ended)
    finally:
        outcomes = recorder.succeed_together(claims, unwritten)
    for member in members:
        if member.key in outcomes:
            guard.attempts.reached("recorded", member.key)
            answers[member.key] = guard.answers.after_attempt(member, outcomes[member.key])
    return answers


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
