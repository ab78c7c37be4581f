"""Leaves word of what went wrong: in Postgres, and for the log if Celery will not hear of it."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ...models import attempts
from ...models.attempts import Noted
from ...models.operations import Record
from ...models.postgres.database import Database
from ...models.states import State
from ..base.persistence import persistently
from ..base.redacted_errors import redacted_error
from ..base.text import describe
from ..operations import attempt_endings
from ..operations.endings import Ending, Failure
from .receipt import Claim, Ended, Recorder

logger = logging.getLogger("onceproof")


class Absorbed(NamedTuple):
    """An error that the guard raises to nobody."""

    record: Record
    error: BaseException  # redacted
    is_retried: bool


class ReportingRecorder(Recorder):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.on_absorbed: Callable[[Absorbed], None] = lambda _: None

    def fail(self, claim: Claim, failure: Failure) -> Ended:
        # First, so that whoever sees the ending also finds its traceback.
        if not (failure.ending is Ending.SUSPENDED and failure.suspension.reason):
            is_stopping = not isinstance(failure.error, Exception | None)
            noted = attempt_endings.noted(claim.attempt, failure, claim.policy.effect)
            self._note(claim.key, noted._replace(claim=claim.token), waits=not is_stopping)
        ended = super().fail(claim, failure)
        error = failure.error
        if claim.parent is None and ended.record and error is not None and _goes_untold(ended):
            self.absorb(ended.record, f"Attempt {claim.attempt}", error)
        return ended

    def note_answer(self, record: Record, answer: Noted) -> None:
        """Of `reconcile`, which was asked just after `record` was read."""
        worker = f"{socket.gethostname()}:{os.getpid()}"
        answer = answer._replace(is_reconcile=True, worker=worker, started_at=record.now)
        self._note(record.key, answer, waits=True)

    def absorb(
        self, record: Record, who: str, error: BaseException, *, is_retried: bool = False
    ) -> None:
        """Error trackers take a record at ERROR for an event. Like Celery's, a retry is none."""
        error = redacted_error(error)
        logger.log(
            logging.WARNING if is_retried else logging.ERROR,
            "%s of %r raised %s. The operation is %s.",
            who,
            record.key,
            describe(error),
            record.state,
            exc_info=error,
        )
        with suppress(Exception):  # it must not pass for an error of the body's
            self.on_absorbed(Absorbed(record, error, is_retried))

    def _note(self, key: str, it: Noted, *, waits: bool) -> None:
        def write() -> None:
            attempts.note(self._database, key, it)

        with suppress(Exception):  # the ending itself must still be recorded
            persistently(write, key) if waits else write()


def _goes_untold(ended: Ended) -> bool:
    """Celery is told of a retry, and of an outcome. A workflow raises once it has been undone."""
    assert ended.record is not None
    is_being_asked = ended.record.state is State.OUTCOME_UNKNOWN and not ended.record.is_concluded
    return is_being_asked or not ended.is_ours
