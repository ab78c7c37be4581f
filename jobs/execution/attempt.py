"""One attempt: runs a body under its claim, and has what became of it recorded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from ...models import operations
from ...models.postgres.database import Database
from ...models.states import State
from ..base import tracing
from ..base.codec import Receipts
from ..base.persistence import persistently
from ..base.text import describe
from ..coroutines.awaiting import before_awaiting
from ..definitions.policy import Effect
from ..errors import Unavailable
from ..operations import endings
from ..operations.endings import Ending, Failure
from . import spans
from .context import CurrentOperation, Flow, current_key, serve
from .delivery import Delivery
from .receipt import Claim, Continued, Ended, Returned
from .reporting import ReportingRecorder
from .transaction import BodyTransaction, SessionTransaction

Body = Callable[[CurrentOperation], Any]


class Work(NamedTuple):
    body: Body
    classify: Callable[[BaseException], Failure]  # what an error of the body's means
    flow: Flow | None = None  # behind `op.step()`
    delivery: Delivery | None = None  # for its span. A step has none


class Attempts:
    """Opens attempts, and holds what they share."""

    def __init__(
        self,
        database: Database,
        receipts: Receipts,
        begin: Callable[[], BodyTransaction] | None = None,
    ) -> None:
        self.database = database
        self.receipts = receipts
        self.recorder = ReportingRecorder(database)
        self._begin = begin or (lambda: SessionTransaction(database))
        # Crash tests set this, to stop the process at a named point.
        self.at_checkpoint: Callable[[str, str], None] | None = None

    def open(self, claim: Claim, work: Work) -> "Attempt":
        if claim.policy.effect is Effect.TRANSACTIONAL:
            return _TransactionalAttempt(self, claim, work, persistently(self._begin, claim.key))
        return Attempt(self, claim, work)

    def reached(self, checkpoint: str, key: str) -> None:
        if self.at_checkpoint:
            self.at_checkpoint(checkpoint, key)

    def context(self, claim: Claim) -> CurrentOperation:
        parent = claim.parent
        ask = self._cancel_requested if parent is None else lambda _: self._cancel_requested(parent)
        return CurrentOperation(
            claim.key, claim.attempt, claim.generation, ask, claim.concurrency_key
        )

    def _cancel_requested(self, key: str) -> bool:
        try:
            return operations.is_cancel_requested(self.database, key)
        except Unavailable:  # an outage must not end the attempt that only wanted to know
            return False


class Attempt:
    def __init__(self, attempts: Attempts, claim: Claim, work: Work) -> None:
        self._attempts = attempts
        self._recorder = attempts.recorder
        self._claim = claim
        self._work = work
        self._session: Callable[[], Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(self) -> Returned | Failure:
        if not tracing.is_on():
            return self._run()
        with spans.of_attempt(self._claim, self._work.delivery) as span:
            result = self._run()
            spans.end_attempt(span, self._claim, result)
        return result

    def _run(self) -> Returned | Failure:
        attempts, claim, (body, classify, flow, _) = self._attempts, self._claim, self._work
        attempts.reached("claimed", claim.key)
        try:
            if claim.turn:
                claim.turn.begin(attempts.database)
            value = serve(attempts.context(claim), body, session=self._session, flow=flow)
            returned = _returned(attempts.receipts, value)
        except BaseException as error:
            return classify(error)
        attempts.reached("applied", claim.key)
        return returned

    def record(self, result: Returned | Failure) -> Returned | Ended:
        outcome = self._record(result)
        self._attempts.reached("recorded", self._claim.key)
        return outcome

    def _record(self, result: Returned | Failure) -> Returned | Ended:
        if isinstance(result, Returned):
            return self._recorder.succeed(self._claim, result)
        return self._recorder.fail(self._claim, result)


class _TransactionalAttempt(Attempt):
    """The body's writes and the receipt commit together, or neither does."""

    def __init__(
        self, attempts: Attempts, claim: Claim, work: Work, transaction: BodyTransaction
    ) -> None:
        super().__init__(attempts, claim, work)
        self._transaction = transaction
        self._session = transaction.session
        self._is_open = True
        self._is_impatient = False

    def __exit__(self, *_: object) -> None:
        if self._is_open:
            self._transaction.close()

    def run(self) -> Returned | Failure:
        reset = before_awaiting.set(self._share_with_loop)
        try:
            return super().run()
        finally:
            before_awaiting.reset(reset)

    def _share_with_loop(self) -> None:
        if current_key() == self._claim.key:  # and not a task that the body calls
            self._is_impatient = self._transaction.share_with_loop()

    def _record(self, result: Returned | Failure) -> Returned | Ended:
        claim = self._claim
        committed = self._commit(result) if isinstance(result, Returned) else result
        self._is_open = False
        is_intact = self._transaction.close()
        if not isinstance(committed, Failure):
            assert isinstance(result, Returned)
            self._recorder.wake(claim, *committed)
            return result
        failure = committed
        if failure.ending in (Ending.ERROR, Ending.LOST):
            failure = endings.conflict(failure.error, is_impatient=self._is_impatient) or failure
        if not is_intact and failure.ending is Ending.ERROR:
            broke = endings.lost(f"the connection broke ({failure.text})")
            failure = replace(broke, error=failure.error)
        # Only the row can tell whether a commit that was cut off went through.
        ended = self._recorder.fail(claim, failure)
        record = ended.record
        if record and record.state is State.SUCCEEDED and record.claim == claim.token:
            self._recorder.wake(claim, record.has_waiters, record.concurrency_key)
            return result if isinstance(result, Returned) else Ended(record)
        return ended

    def _commit(self, returned: Returned) -> tuple[bool, str | None] | Failure:
        is_at_receipt = False
        try:
            executor = self._transaction.finish_body()
            is_at_receipt = True
            written = self._recorder.write_receipt(executor, self._claim, returned)
            is_at_receipt = False
            if written is None:
                return endings.lost("it had been given up")
            self._attempts.reached("uncommitted", self._claim.key)
            self._transaction.commit()
        except Exception as error:
            if is_at_receipt and not _is_aborted(error):
                return replace(endings.lost(describe(error)), error=error)
            return self._work.classify(error)
        return written


def _returned(receipts: Receipts, value: Any) -> Returned:
    if not isinstance(value, Continued):
        return Returned(*receipts.pack(value))
    receipt = value.receipt or receipts.pack(None)[0]
    return Returned(receipt, receipts.unpack(*receipt), value.record)


def _is_aborted(error: Exception) -> bool:
    """Whether the body had swallowed an error of its own, which ended the transaction."""
    return getattr(getattr(error, "orig", error), "sqlstate", "") == "25P02"
