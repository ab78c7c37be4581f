"""Why a pending operation has not begun, in one sentence, for callers, commands and the tab."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial

from ...models.admin import search, whereabouts
from ...models.admin.whereabouts import Whereabouts
from ...models.flow import gates
from ...models.flow.gates import Gate
from ...models.operations import Record
from ...models.outbox import MessageState, Obstacle
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base.masking import masked
from ..base.phrases import in_utc
from ..definitions.options import NO_END
from ..definitions.rates import Rate
from ..flow import debounce


def longest_silence(lease_ttl: float) -> float:
    """A worker leaves word several times in a lease; the rest is for a busy machine."""
    return 2 * lease_ttl + 5


def waits_for(executor: Executor, records: Sequence[Record], silence: float) -> dict[str, str]:
    """By key, for those that are pending. A worker that is quiet for `silence` seconds is gone."""
    pending = [record for record in records if record.state is State.PENDING]
    if not pending:
        return {}
    places = whereabouts.of(executor, [record.key for record in pending], silence)
    names = {kind + it.task for it in pending for kind in (gates.TASK, gates.RATE, gates.RESTORE)}
    known = gates.read(executor, names | {it.gate for it in places.values() if it.gate})
    debounced = [
        it.key
        for it in pending
        if not it.attempt and it.key in places and places[it.key].is_debounced
    ]
    earlier = debounce.runs_before(debounced, partial(search.outlines_of, executor))
    return {it.key: _why(it, places.get(it.key), known, earlier.get(it.key)) for it in pending}


def awaited(record: Record) -> str | None:
    """The signal, sleep or step, as the workflow has recorded it."""
    is_waiting = record.state is State.PENDING and not record.is_due
    return (record.waits_for or None) if is_waiting else None


def due_at(record: Record) -> datetime | None:
    """None for a wait with no time-out, whose stored date means nothing to a person."""
    if record.due_at is None or record.waits_for is None:
        return record.due_at
    return None if (record.due_at - record.now).total_seconds() > NO_END / 2 else record.due_at


def _why(
    record: Record, place: Whereabouts | None, known: dict[str, Gate], earlier: Record | None
) -> str:
    undoing = "" if record.undoing is None else "is being undone, and "
    return f"It {undoing}waits for {_what(record, place, known, earlier)}."


def _what(
    record: Record, place: Whereabouts | None, known: dict[str, Gate], earlier: Record | None
) -> str:
    if record.due_at and not record.is_due:
        return _later(record, place)
    if record.parent:
        return f"its workflow, {record.parent!r}"
    if place is None:
        return "the sweeper, to give it a new message"
    if gate := _gate_before(record, place, known):
        return _of_gate(gate)
    if place.error:
        who = "the broker" if place.error.startswith(Obstacle.UNPUBLISHED.preamble) else "a worker"
        return f"{who} to take it. {masked(place.error).rstrip('.')}"
    if place.state == MessageState.PARKED and record.concurrency_key:
        is_taken = place.seat_holder not in (None, record.key)
        holder = f", which {place.seat_holder!r} holds" if is_taken else ""
        return f"a seat under the concurrency key {record.concurrency_key!r}{holder}"
    if earlier:
        return f"the run before it, {earlier.key!r}"
    if not place.queue:
        return "a worker"
    unserved = ", which no worker consumes" if place.is_unserved else ""
    return f"a worker of the queue {place.queue!r}{unserved}"


def _gate_before(record: Record, place: Whereabouts, known: dict[str, Gate]) -> Gate | None:
    """What needs a person comes first. Its message need not have reached that gate yet."""
    restore, task = known.get(gates.RESTORE + record.task), known.get(gates.TASK + record.task)
    if restore and restore.was_paused_after(record.created_at):
        return restore
    is_held = place.state == MessageState.HELD
    is_let_through = task is not None and place.gate == task.name and not is_held  # as a probe
    if task and (task.paused_at or (task.tripped_at and not is_let_through)):
        return task
    if is_held:
        return known.get(place.gate or "")
    rate = known.get(place.gate or gates.RATE + record.task)
    return rate if rate and rate.is_throttled else None


def _of_gate(gate: Gate) -> str:
    name = gate.name.partition(":")[2]
    if gate.paused_at and gate.name.startswith(gates.RESTORE):
        return (
            f"a person to resume {name}: Postgres went back in time before "
            f"{in_utc(gate.paused_at)}, so it may have been applied already"
        )
    if gate.paused_at:
        by = masked(gate.paused_by)
        return f"a person to resume {name}, which {by} paused at {in_utc(gate.paused_at)}"
    if gate.tripped_at:
        return (
            f"a probe of {name} to succeed: its breaker holds it, after {gate.failures} ambiguous "
            "endings in a row"
        )
    if gate.throttled_until and gate.is_throttled:
        return f"the rate key {name!r}, which is throttled until {in_utc(gate.throttled_until)}"
    if gate.most and gate.period:
        return f"its turn under the rate key {name!r}, at {Rate(gate.most, gate.period)}"
    return f"its turn, now that {name} is no longer held"


def _later(record: Record, place: Whereabouts | None) -> str:
    if (until := due_at(record)) is None:
        return f"{record.waits_for}, with no time-out"
    if record.waits_for:
        return f"{record.waits_for}, until {in_utc(until)}"
    if record.attempt:
        return f"its next try, at {in_utc(until)}"
    if place and place.is_debounced:
        return f"more calls to merge with, until {in_utc(until)}"
    return f"its time, at {in_utc(until)}"
