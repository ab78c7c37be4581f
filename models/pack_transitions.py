"""The transitions that members of a pack make in one commit. No claim waits for a lock."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .flow import restores
from .flow.gates import NO_GATE_IS_WATCHED
from .operations import has_state
from .payload import Payload
from .postgres.database import Database
from .postgres.statement import Executor, Statement, opaque
from .seats import first_in_line
from .states import State
from .transitions import (
    BY_WORKER,
    CLAIM,
    ENDED,
    FENCE,
    SUCCEED,
    TAKEN_SEATS,
    UNTOUCHED,
    Claimant,
    log_of,
)

Written = dict[str, tuple[bool, str | None]]  # by key, what `write_receipt` returns


class Following(NamedTuple):
    """A member whose first attempt is to come, and needs no admission."""

    key: str
    task_id: str
    digests: str | None  # it is claimed only if it was recorded with these


class Turnover(NamedTuple):
    written: Written
    claimed: dict[str, int]  # each with its generation
    at: float


_LOG_BOTH = f"""both_of AS (
    SELECT key, task, state, attempt, '{{}}'::jsonb AS more FROM ended
    UNION ALL SELECT key, task, state, attempt, {BY_WORKER} FROM claimed
), {log_of("both_of", "more")}"""


def _receipt_and_claim(seat: str, condition: str) -> Statement:
    return Statement(f"""
        WITH {ENDED}, claimed AS (
            UPDATE {{schema}}.operations SET {CLAIM}, slot = {seat}
            WHERE ctid = (
                SELECT ctid FROM {{schema}}.operations o
                WHERE key = %(next_key)s::text AND task_id = %(task_id)s::text AND {UNTOUCHED}
                    AND (digests = %(digests)s::text) IS NOT FALSE
                    AND {NO_GATE_IS_WATCHED} AND {condition}
                FOR UPDATE SKIP LOCKED
            )
            RETURNING key, task, state, attempt, generation
        ), {_LOG_BOTH}
        SELECT has_waiters, lane, (SELECT generation FROM claimed), {restores.EPOCH} FROM ended
    """)


_RECEIPT_AND_CLAIM = _receipt_and_claim("NULL", "EXISTS (SELECT FROM ended)")
# The only seat under a concurrency key goes to the first in its line.
_RECEIPT_AND_CLAIM_OF_SEAT = _receipt_and_claim(
    "1",
    f"""(lane = (SELECT lane FROM ended)) IS TRUE
        AND (SELECT array_agg(slot) FROM ({TAKEN_SEATS}) taken) = ARRAY[1]
        AND (SELECT id FROM {first_in_line("o.lane", "1")} earliest) = o.id + 0""",
)


def _all_ended(fence: str) -> str:
    receipt = "(SELECT receipts FROM given) -> key"
    return f"""given AS (SELECT {opaque("receipts", "text")}::jsonb AS receipts), ended AS (
        UPDATE {{schema}}.operations o
        SET {SUCCEED}, result_type = {receipt} ->> 0, result = {receipt} ->> 1
        WHERE key = ANY(ARRAY(SELECT jsonb_object_keys(receipts) FROM given)) AND {fence}
        RETURNING key, task, state, attempt, has_waiters, lane
    )"""


_WRITTEN = "(SELECT json_object_agg(key, json_build_array(has_waiters, lane)) FROM ended)::text"

_RECEIPTS_AND_CLAIMS = Statement(f"""
    WITH {_all_ended(FENCE)}, claimed AS (
        UPDATE {{schema}}.operations SET {CLAIM}
        WHERE ctid = ANY(ARRAY(
            SELECT (
                SELECT ctid FROM {{schema}}.operations o
                WHERE key = member ->> 0 AND task_id = member ->> 1 AND {UNTOUCHED}
                    AND (digests = member ->> 2) IS NOT FALSE
                FOR UPDATE SKIP LOCKED
            )
            FROM jsonb_array_elements({opaque("following", "text")}::jsonb) member
        )) AND {NO_GATE_IS_WATCHED}
        RETURNING key, task, state, attempt, generation
    ), {_LOG_BOTH}
    SELECT {_WRITTEN}, (SELECT json_object_agg(key, generation) FROM claimed)::text,
        {restores.EPOCH}
""")

_OF_REQUEST = f"split_part(claim, '.', 1) = %(token)s::text AND {has_state(State.RUNNING)}"
_RECEIPTS_LEFT = Statement(f"WITH {_all_ended(_OF_REQUEST)}, {log_of('ended')} SELECT {_WRITTEN}")

_UNHINDERED = Statement(f"""
    SELECT key FROM {{schema}}.operations o
    WHERE key = ANY({opaque("keys", "text[]")}) AND {FENCE} AND NOT cancel_requested
        AND {NO_GATE_IS_WATCHED}
""")


def start_receipt_and_claim(
    database: Database,
    key: str,
    result: Payload,
    claimant: Claimant,
    task: str,
    following: Following,
    *,
    passes_seat: bool,
) -> Callable[[], Turnover]:
    """The claim is made only with the receipt, which shows that Postgres has not gone back."""
    token, policy, ttl, worker = claimant
    receive = database.start(
        _RECEIPT_AND_CLAIM_OF_SEAT if passes_seat else _RECEIPT_AND_CLAIM,
        key=key,
        result_type=result.content_type,
        result=result.text,
        task=task,
        next_key=following.key,
        task_id=following.task_id,
        digests=following.digests,
        token=token,
        policy=policy,
        ttl=ttl,
        worker=worker,
    )

    def turnover() -> Turnover:
        if not (rows := receive()):
            return Turnover({}, {}, 0.0)
        [(has_waiters, concurrency_key, generation, at)] = rows
        if generation is None:
            return Turnover({key: (has_waiters, concurrency_key)}, {}, at)
        freed = None if passes_seat else concurrency_key
        return Turnover({key: (has_waiters, freed)}, {following.key: generation}, at)

    return turnover


def write_receipts_and_claim(
    executor: Executor,
    receipts: Mapping[str, Payload],
    claimant: Claimant,
    task: str,
    following: Sequence[Following],
) -> Turnover:
    """Only for operations that are safe to repeat."""
    [(written, claimed, at)] = executor.run(
        _RECEIPTS_AND_CLAIMS,
        receipts=json.dumps(receipts),
        following=json.dumps(following),
        task=task,
        **claimant._asdict(),
    )
    return Turnover(_written(written), json.loads(claimed or "{}"), at)


def write_receipts_left(executor: Executor, receipts: Mapping[str, Payload], token: str) -> Written:
    """For the worker's main process, which has the token of the pack's request."""
    [(written,)] = executor.run(_RECEIPTS_LEFT, receipts=json.dumps(receipts), token=token)
    return _written(written)


def unhindered(executor: Executor, keys: Collection[str], token: str, task: str) -> set[str]:
    """Of those that the token has claimed, the ones that it could claim now too."""
    return {key for (key,) in executor.run(_UNHINDERED, keys=list(keys), token=token, task=task)}


def _written(text: str | None) -> Written:
    return {key: (waits, freed) for key, (waits, freed) in json.loads(text or "{}").items()}
