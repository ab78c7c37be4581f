"""Ending the attempts of workers that have died."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from ...models import (
    attempts,
    operations,
    outbox,
    outbox_relay,
    outbox_writes,
    pack_transitions,
    transitions,
)
from ...models.liveness import heartbeats
from ...models.operations import Record
from ...models.payload import Payload
from ...models.postgres.database import Database
from ...models.states import FINAL_STATES, State
from ..definitions.policy import stored_policy
from ..errors import Unavailable
from ..flow import breaker, debounce
from ..operations import apply, attempt_endings, endings
from ..operations.endings import Failure
from ..operations.withdrawal import withdraw
from .leases import Lease, Leases, is_shared, request_token

logger = logging.getLogger("onceproof")

_MOST_AT_ONCE = 5_000


class CutOff(NamedTuple):
    """A delivery whose process died, or was stopped, before it had answered."""

    token: str
    reason: str
    task_id: str
    key: str | None  # known only if the message came from the outbox
    is_redelivered: bool
    is_member: bool = False  # of a pack, whose token may also hold the claim of the next
    is_unentered: Callable[[], bool] = lambda: False  # its body, for certain, once it is dead


class LeftReceipt(NamedTuple):
    task_id: str
    receipt: Payload


class Recovery:
    def __init__(self, database: Database, leases: Leases) -> None:
        self._database = database
        self._leases = leases
        self._missing_since: dict[Lease, datetime] = {}

    def run_once(self) -> int:
        """Gives up attempts that have been silent in Postgres and in Redis. Returns how many.

        A lease that is missing may only have been flushed, so it must stay missing for a whole
        `lease_ttl` during which this process could see both servers.
        """
        watched, self._missing_since = self._missing_since, {}
        silent = heartbeats.silent_attempts(self._database, _MOST_AT_ONCE)
        if not silent:
            return 0
        held = self._leases.are_held([(key, token) for key, token, _ in silent])
        missing_since = {
            (key, token): watched.get((key, token), now)
            for (key, token, now), is_held in zip(silent, held, strict=True)
            if not is_held
        }
        now = silent[0][2]
        given_up = sum(
            self._give_up(lease)
            for lease, since in missing_since.items()
            if (now - since).total_seconds() >= self._leases.ttl
        )
        self._missing_since = missing_since
        return given_up

    def after_death(self, token: str, reason: str, only: str | None = None) -> bool:
        """For a pool process that is known to be gone: there is no need to wait for its silence.

        Returns whether it held any claim.
        """
        had_claims = False
        while records := [
            it for it in operations.claimed_with(self._database, token) if only in (None, it.key)
        ]:
            had_claims = True
            # First, or the retry could find its lease still taken.
            self._release([record.key for record in records], token)
            for record in records:
                self._note(record, endings.lost(reason))
                apply.end_attempt(self._database, record, endings.lost(reason))
            # A silent worker is not counted: that is no task's fault.
            policy = stored_policy(records[0].policy)
            if breaker.counts(policy, endings.lost(reason)):
                breaker.note_failure(self._database, records[0].task, policy)
        return had_claims

    def release_unbegun(self, token: str, keys: list[str], *, has_ended: bool) -> None:
        """For members of a pack that will not run in it.

        A live process ends its own claim, unless it has claimed several and may be held up.
        """
        self._release(keys, token)
        apply.give_back(self._database, token, set(keys), lambda it: has_ended or is_shared(it))

    def write_receipts_left(self, token: str, left: Mapping[str, LeftReceipt]) -> None:
        """For members of a pack whose process has died, or is held up by a later one."""
        receipts = {key: it.receipt for key, it in left.items()}
        written = pack_transitions.write_receipts_left(self._database, receipts, token)
        if awaited := [key for key, (has_waiters, _) in written.items() if has_waiters]:
            outbox_writes.wake_duplicates(self._database, awaited)
        if written:
            outbox_writes.clear(self._database, [(key, left[key].task_id) for key in written])

    def after_cut_off(self, cut_off: CutOff) -> bool:
        """Whether the outbox sends the message again. If not, the broker must."""
        only = cut_off.key if cut_off.is_member else None
        if only and cut_off.is_unentered():
            self.release_unbegun(cut_off.token, [only], has_ended=True)
        if self.after_death(cut_off.token, cut_off.reason, only):
            return True
        key = cut_off.key or self._key_of(cut_off.task_id)
        record = operations.read(self._database, key) if key else None
        if record is None:
            return False  # it died before its claim, and is the only trace of the call
        self._release([record.key], cut_off.token)
        # Its process saw only a signal, and may have recorded that. The reason is known here.
        for number in attempts.lost_in(self._database, record.key, cut_off.token):
            why = attempt_endings.noted(number, endings.lost(cut_off.reason))
            attempts.note(self._database, record.key, why)
        if record.claim and request_token(record.claim) == cut_off.token:
            if record.is_concluded:  # it died before it could answer
                outbox_writes.postpone(self._database, record, 0.0)
            return True
        if record.task_id == cut_off.task_id and _is_being_reconciled(record):
            self._ask_again_later(record, cut_off.reason)
            return True
        # One that kills every process that takes it is left to the relay, which backs off.
        return cut_off.is_redelivered

    def revoke(self, task_ids: list[str]) -> set[str]:
        """Celery keeps a revoke in memory only, and a message may wait here for much longer.

        Returns the ids whose operations have come too far to be cancelled.
        """
        spared = set()
        for key, task_id in outbox.with_task_ids(self._database, task_ids):
            record = operations.read(self._database, key) if key else None
            if record is None:
                outbox_writes.drop_plain(self._database, task_id)
            elif record.task_id == task_id and debounce.has_merged_calls(record):
                spared.add(task_id)
            elif record.task_id == task_id:
                record = withdraw(self._database, record.key, State.CANCELLED, "celery")
                if record and record.state is not State.CANCELLED:
                    spared.add(task_id)
            else:
                # A duplicate. Only a worker that drops its message can tell its chord.
                outbox_relay.unpark(self._database, record.key, task_id)
        return spared

    def refuse(self, key: str, task_id: str, reason: str) -> None:
        """Ends an operation whose message can never be run."""
        record = operations.read(self._database, key)
        if record and record.task_id == task_id and record.state is State.PENDING:
            stop = endings.stopped(record.in_doubt, stored_policy(record.policy), reason)
            record = apply.move(self._database, record, replace(stop, delay=None), in_hand=True)
        if record and record.task_id == task_id and record.state not in FINAL_STATES:
            outbox_writes.keep(self._database, record)
        else:
            outbox_writes.clear(self._database, [(key, task_id)])

    def _note(self, record: Record, failure: Failure) -> None:
        attempts.note(self._database, record.key, attempt_endings.noted(record.attempt, failure))

    def _key_of(self, task_id: str) -> str | None:
        return next((key for key, _ in outbox.with_task_ids(self._database, [task_id])), None)

    def _release(self, keys: list[str], token: str) -> None:
        with suppress(Unavailable):  # they lapse by themselves
            self._leases.release([(key, token) for key in keys])

    def _ask_again_later(self, record: Record, reason: str) -> None:
        """A `reconcile` that is cut off has answered "cannot tell"."""
        lost = attempt_endings.noted(record.attempt, endings.lost(reason))
        attempts.note(
            self._database, record.key, lost._replace(is_reconcile=True, started_at=record.due_at)
        )
        delay = endings.delay_before_asking_again(record, stored_policy(record.policy))
        if moved := transitions.ask_again(self._database, record, delay):
            apply.wake_waiters(self._database, moved)

    def _give_up(self, lease: Lease) -> bool:
        key, token = lease
        try:
            record = operations.read(self._database, key)
            if record is None or record.state is not State.RUNNING or record.claim != token:
                return False
            silence = endings.lost("its worker went silent")
            if is_shared(token):  # it may never have begun
                silence = replace(silence, spends_retry=False, within_max_retries=True)
            ended = apply.end_attempt(self._database, record, silence, if_silent=True)
            if ended:
                self._note(record, silence)
        except Unavailable:
            raise
        except Exception:
            logger.exception("Could not recover %r; the others go on.", key)
            return False
        if ended:
            logger.warning(
                "Attempt %d of %r was lost. It is now %s.", ended.attempt, key, ended.state
            )
        return ended is not None


def _is_being_reconciled(record: Record) -> bool:
    return record.state is State.OUTCOME_UNKNOWN and record.is_due and not apply.has_steps(record)
