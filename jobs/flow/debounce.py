"""Merging the calls for a subject into runs. Each run is an operation, keyed `subject@number`."""

from collections.abc import Callable, Iterable
from functools import partial

from ...models import callers, operations, outbox_writes, transitions
from ...models.callers import Caller
from ...models.flow import debounced
from ...models.operations import Record
from ...models.postgres.statement import Executor
from ...models.states import State
from ...models.transitions import NewOperation
from ..definitions.task import Definition
from ..errors import KeyConflict

_LONGEST_IN_PERIODS = 10


def take_call(
    executor: Executor, call: NewOperation, definition: Definition, generation: int
) -> tuple[Record, bool]:
    """The run that will serve the call, and whether the call has made it."""
    assert definition.debounce is not None
    subject, quiet, number = call.plain_key or call.key, definition.debounce, 0
    with executor.atomic() as transaction:
        while True:
            latest = debounced.lock_latest(transaction, subject)
            if latest and not definition.answers_to(latest.task):
                raise KeyConflict(f"{subject!r} is a key of the task {latest.task}. Use another.")
            if latest and latest.state is State.PENDING and latest.attempt == 0:
                longest = _LONGEST_IN_PERIODS * quiet
                return debounced.merge(transaction, latest, call, quiet, longest), False
            if latest:
                debounced.supersede(transaction, latest)
            number = max(number, _parts(latest.key)[1] if latest else 0) + 1
            run = call._replace(
                key=f"{subject}@{number}", plain_key=subject, delay=max(call.delay, quiet)
            )
            if transitions.record(transaction, run, generation):
                made = operations.read(transaction, run.key)
                assert made is not None
                return made, True


def take_awaited_call(
    executor: Executor, call: NewOperation, definition: Definition, generation: int
) -> tuple[str, bool]:
    """For a caller who gets the run's answer under its own id. Safe to repeat."""
    message = call.message
    with executor.atomic() as transaction:
        if key := debounced.key_of_caller(transaction, message.task_id):
            return key, False
        run, is_first = take_call(transaction, call, definition, generation)
        callers.add_duplicate(transaction, Caller(message.task_id, run.key, False), None)
        if not is_first:
            outbox_writes.add(transaction, message, key=run.key)
        return run.key, is_first


def run_before(executor: Executor, run: Record) -> Record | None:
    """An earlier run that may still start an attempt, which would have older arguments."""
    return runs_before([run.key], partial(operations.read_many, executor)).get(run.key)


def runs_before(
    keys: list[str], read: Callable[[list[str]], Iterable[Record]]
) -> dict[str, Record]:
    """`run_before` for many, with one read for each step back that any of them needs."""
    found, places = {}, {key: _parts(key) for key in keys}
    while places := {key: (subject, n - 1) for key, (subject, n) in places.items() if n > 1}:
        names = {key: f"{subject}@{number}" for key, (subject, number) in places.items()}
        records = {it.key: it for it in read(list(names.values()))}
        for key, name in names.items():
            earlier = records.get(name)
            if earlier and not earlier.is_concluded:
                found[key] = earlier
            # One that was attempted has waited for those before it.
            if earlier is None or not earlier.is_concluded or earlier.attempt:
                del places[key]
    return found


def later_run(executor: Executor, record: Record) -> Record | None:
    """The subject's latest, if this is an earlier run of a debounced task."""
    subject, number = _parts(record.key)
    latest = operations.find(executor, subject, subject) if number else None
    is_later = latest and latest.task == record.task and _parts(latest.key) > (subject, number)
    return latest if is_later else None


def has_merged_calls(record: Record) -> bool:
    return record.overruled and _parts(record.key)[1] > 0 and record.attempt == 0


def _parts(key: str) -> tuple[str, int]:
    """One that was recorded before its task was debounced has no number."""
    subject, _, number = key.rpartition("@")
    is_numbered = subject and number.isascii() and number.isdigit() and len(number) < 15
    return (subject, int(number)) if is_numbered else (key, 0)
