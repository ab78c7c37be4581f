"""`once.operations`: looking at operations, and deciding about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from ...models import moves, operations, outlines, transitions
from ...models.admin import search
from ...models.flow import gates
from ...models.moves import Move
from ...models.operations import Record, Role
from ...models.payload import Payload
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base.codec import Receipts
from ..base.text import describe, person, storable
from ..base.waiting import page_size, wait_for
from ..definitions.keys import stored_key, valid_name
from ..errors import InvalidCall, NotFound, StaleDecision
from ..execution.context import refuse_to_wait_for_own_seat
from ..flow import debounce
from ..operations import apply, signals
from ..operations.leftovers import needs_a_person, unsettled_steps
from ..operations.withdrawal import withdraw
from ..snapshots import Attempt, Operation, snapshot
from . import attempts
from .holds import guarded_name
from .reasons import longest_silence, waits_for
from .retention import Retention

OUTCOMES = ("applied", "not_applied", "run_again")
_CAN_RUN_A_STEP = (State.FAILED, State.OUTCOME_UNKNOWN, State.RUNNING, State.PENDING)


class Operations:
    def __init__(
        self,
        database: Database,
        receipts: Receipts,
        max_page: int,
        retention: Retention,
        task_names: Callable[[], Mapping[str, str]],
        lease_ttl: float,
    ) -> None:
        self._silence = longest_silence(lease_ttl)
        self._task_names = task_names
        self._database = database
        self._receipts = receipts
        self._max_page = max_page
        self._retention = retention

    def get(self, key: str) -> Operation | None:
        record = operations.find(self._database, stored_key(key), key)
        if record is None:
            return None
        why = waits_for(self._database, [record], self._silence)
        return snapshot(record, self._receipts, why.get(record.key))

    def list(
        self,
        state: str | None = None,
        task: str | None = None,
        since: datetime | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[Operation]:
        """Newest first. `since` is about creation; `after` is the last key of the page before."""
        if state is not None and state not in list(State):
            raise InvalidCall(f"{state!r} is not a state. They are: {', '.join(State)}.")
        if since is not None and not isinstance(since, datetime):
            raise InvalidCall(f"`since` must be a datetime, not {type(since).__name__}.")
        if after is not None:
            self._existing(self._database, after)
        criteria = search.Criteria(
            state=State(state) if state else None,
            task=None if task is None else storable(str(getattr(task, "name", task))),
            since=since and since.astimezone(),
        )
        found = search.matching(self._database, criteria, page_size(limit, self._max_page), after)
        why = waits_for(self._database, [outline.record for outline in found], self._silence)
        records = outlines.filled(self._database, found)
        return [snapshot(record, self._receipts, why.get(record.key)) for record in records]

    def attempts(self, key: str) -> Sequence[Attempt]:
        """The latest `max_page`, oldest first, each followed by the answers of `reconcile`."""
        record = operations.find(self._database, stored_key(key), key)
        return attempts.of(
            self._database, record or self._existing(self._database, key), self._max_page
        )

    def wait(self, key: str, timeout: float | None = None) -> Operation:
        """Until it has ended or is unknown. A key that no worker has seen yet is waited for too."""
        stored_key(key)

        def concluded() -> Record | None:
            record = operations.find(self._database, key, key)
            if record and record.state is State.PENDING:
                refuse_to_wait_for_own_seat(key, record.concurrency_key)
            return record if record and record.is_concluded else None

        return snapshot(wait_for(concluded, timeout, f"{key!r} has not ended"), self._receipts)

    def cancel(self, key: str, by: str | None = None, *, session: object = None) -> Operation:
        """Ends an operation that is waiting. One that is running is only asked to stop."""
        by = None if by is None else person(by)
        executor = self._database.on(session)
        if found := operations.find(executor, stored_key(key), key):
            key = found.key  # as its first call spelled it, or a subject's latest run
        if reason := why_not_cancelled(self._existing(executor, key)):
            raise InvalidCall(reason)
        record = withdraw(executor, key, State.CANCELLED, by)
        return snapshot(record or self._existing(executor, key), self._receipts)

    def signal(
        self,
        key: str,
        name: str,
        data: object = None,
        *,
        by: str | None = None,
        session: object = None,
    ) -> bool:
        """Delivers it, before or after the wait begins. True if this call has made it.

        False if one of that name stands already, or the wait for it has timed out.
        """
        by = None if by is None else person(by)
        name = valid_name(name)
        payload = self._stored(data, f"The data of the signal {name!r}")
        executor = self._database.on(session)
        try:
            return signals.deliver(executor, stored_key(key), name, payload, by)
        except NotFound:
            if (spelled := operations.find(executor, key, key)) is None:
                raise
            return signals.deliver(executor, spelled.key, name, payload, by)

    def resolve(
        self,
        operation: Operation,
        outcome: str,
        by: str,
        result: object = None,
        *,
        session: object = None,
    ) -> Operation:
        """Settles an unknown outcome, provided that it is still as `operation` shows it."""
        if outcome not in OUTCOMES:
            raise InvalidCall(f"The outcome must be one of {', '.join(OUTCOMES)}; not {outcome!r}.")
        if result is not None and outcome != "applied":
            raise InvalidCall('Only the outcome "applied" takes a result.')
        by = person(by)
        receipt = self._stored(result, "The result")
        with self._database.on(session).atomic() as transaction:
            record = self._unchanged(transaction, operation)
            was_forgotten = outcome == "applied" and may_be_forgotten(transaction, record)
            if not (needs_a_person(record) or was_forgotten):
                raise _not_in(record, State.OUTCOME_UNKNOWN)
            if steps := unsettled_steps(transaction, record.key):
                names = ", ".join(repr(step.key) for step in steps)
                raise InvalidCall(f"Settle the step {names}, and {record.key!r} goes on by itself.")
            to = _settling(record, outcome, receipt)
            return self._apply(transaction, record, to.noting(by=by, outcome=outcome))

    def retry(
        self, operation: Operation, by: str | None = None, *, session: object = None
    ) -> Operation:
        """Runs a failed operation again, provided that it is still as `operation` shows it."""
        by = None if by is None else person(by)

        def again(record: Record) -> Move:
            return moves.run_failed_again(in_doubt=record.in_doubt).noting(by=by)

        with self._database.on(session).atomic() as transaction:
            record = self._unchanged(transaction, operation)
            steps = operations.unfinished_steps(transaction, record.key)
            waits_for = {step.state for step in steps if needs_a_person(step)}
            has_failed_undo = record.state is State.OUTCOME_UNKNOWN and waits_for == {State.FAILED}
            if record.state is not State.FAILED and not has_failed_undo:
                raise _not_in(record, State.FAILED)
            for step in steps:
                if step.state is State.FAILED and _may_run_again(step, record):
                    transitions.move(transaction, step, again(step))
            return self._apply(transaction, record, again(record))

    def forget(self, key: str, by: str | None = None, *, session: object = None) -> Operation:
        """Erases the arguments, result and errors of one that has ended. Its key stays used."""
        executor = self._database.on(session)
        self._retention.forget(executor, self._existing(executor, key), by)
        return snapshot(self._existing(executor, key), self._receipts)

    def pause(self, task: object, by: str, *, session: object = None) -> bool:
        """No attempt of the task starts until it is resumed. False if it was paused already."""
        executor = self._database.on(session)
        return gates.pause(executor, guarded_name(executor, task, self._task_names()), person(by))

    def resume(self, task: object, by: str, *, session: object = None) -> bool:
        """Ends a pause, the breaker's hold and that after a restore. False if there was none."""
        executor = self._database.on(session)
        return gates.resume(executor, guarded_name(executor, task, self._task_names()), person(by))

    def _apply(self, executor: Executor, record: Record, to: Move) -> Operation:
        if to.state is State.PENDING:
            if later := debounce.later_run(executor, record):
                raise InvalidCall(
                    f"{record.key!r} cannot run again: {later.key!r} has newer arguments. "
                    "Send a new call for the subject."
                )
            whole = self._existing(executor, record.parent) if record.parent else record
            if reason := why_not_again(record, whole):
                raise InvalidCall(reason)
        moved = (
            apply.move_step(executor, record, to)
            if record.parent
            else apply.move(executor, record, to)
        )
        if moved is None:
            raise _stale(record.key)
        return snapshot(moved, self._receipts)

    def _stored(self, value: object, what: str) -> Payload:
        try:
            payload = self._receipts.codec.dump_result(value)
        except Exception as error:
            raise InvalidCall(f"{what} cannot be serialised ({describe(error)}).") from None
        if payload.size > self._receipts.max_bytes:
            raise InvalidCall(
                f"{what} is larger than {self._receipts.max_bytes} bytes. "
                "Pass an id instead, or raise max_result_bytes."
            )
        return payload

    def _unchanged(self, executor: Executor, seen: Operation) -> Record:
        if not isinstance(seen, Operation):
            raise InvalidCall(
                "Pass the Operation that you looked at, from once.operations.get(key), "
                f"not a {type(seen).__name__}."
            )
        record = self._existing(executor, seen.key)
        # Parents are locked before their steps, everywhere.
        operations.read(executor, record.parent or record.key, lock=True)
        if (record.revision, record.task_id) != (seen.revision, seen.task_id):
            raise _stale(seen.key)
        return record

    def _existing(self, executor: Executor, key: str) -> Record:
        record = operations.read(executor, stored_key(key))
        if record is None:
            raise NotFound(f"No operation has the key {key!r}.")
        return record


def may_be_forgotten(executor: Executor, record: Record) -> bool:
    """Whether it is pending only by the word of a Postgres that has gone back in time."""
    if record.state is not State.PENDING or record.parent:
        return False
    held = gates.read(executor, [gates.RESTORE + record.task]).values()
    return any(gate.was_paused_after(record.created_at) for gate in held)


def _settling(record: Record, outcome: str, receipt: Payload) -> Move:
    """The record is unknown, an undo that has failed, or held after a restore."""
    has_failed = record.state is State.FAILED
    if outcome == "run_again":
        again = moves.run_failed_again(in_doubt=record.in_doubt)
        return again if has_failed else moves.run_unknown_again()
    if outcome == "not_applied" and record.undoing is not None:
        return moves.abort(record.undoing)
    if outcome == "not_applied":
        return replace(moves.fail(None, in_doubt=False), passes=record.role == Role.UNDO)
    if reason := why_not_applied(record):
        raise InvalidCall(reason)
    is_unknown = record.state is State.OUTCOME_UNKNOWN
    return (moves.confirm if is_unknown else moves.succeed_late)(receipt)


def why_not_applied(record: Record) -> str | None:
    if record.undoing is None:
        return None
    return (
        f"{record.key!r} is being undone, so it cannot succeed. Run it again to go on undoing, "
        "or settle it as not applied to leave the rest standing."
    )


def run_of(record: Record) -> str | None:
    """The id of a todo's run, if this is one of its steps, or a step within one."""
    kind, _, rest = record.key.partition(":")
    is_ours = kind == "run" and record.task.startswith("onceproof.")
    return rest.partition(":")[0] if is_ours else None


def why_not_cancelled(record: Record) -> str | None:
    if run_of(record):
        return f"{record.key!r} is a step of a todo, which would go on. Cancel the todo."
    if record.parent:
        return f"{record.key!r} is a step. Cancel its parent, {record.parent!r}."
    return None


def why_not_again(record: Record, whole: Record) -> str | None:
    """`whole` is the operation itself, or a step's parent."""
    if whole.arguments is None:
        return f"{whole.key!r} cannot run again: its arguments were erased."
    if record.parent and whole.state not in _CAN_RUN_A_STEP:
        return f"{record.key!r} cannot run again: its parent is {whole.state}."
    if record.parent and not _may_run_again(record, whole):
        return f"{record.key!r} cannot run again: {whole.key!r} has gone on without it."
    return None


def _may_run_again(step: Record, parent: Record) -> bool:
    return not step.is_passed and (parent.undoing is None or step.role == Role.UNDO)


def _not_in(record: Record, needed: State) -> StaleDecision:
    return StaleDecision(f"{record.key!r} is {record.state}, and only {needed} allows this.")


def _stale(key: str) -> StaleDecision:
    return StaleDecision(f"{key!r} has changed since you looked at it. Look again, then decide.")
