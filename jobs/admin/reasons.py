"""Why a pending operation has not begun, in one sentence, for callers, commands and the tab."""

from collections.abc import Sequence
from datetime import datetime

from ...models import gates
from ...models.admin import whereabouts
from ...models.admin.whereabouts import Whereabouts
from ...models.gates import Gate
from ...models.operations import Record
from ...models.outbox import MessageState
from ...models.postgres.statement import Executor
from ...models.states import State
from ..definitions.options import LONGEST_WAIT
from ..definitions.rates import Rate
from ..flow import debounce


def waits_for(executor: Executor, records: Sequence[Record]) -> dict[str, str]:
    """By key, for those that are pending."""
    pending = [record for record in records if record.state is State.PENDING]
    if not pending:
        return {}
    places = whereabouts.of(executor, [record.key for record in pending])
    names = {gates.TASK + record.task for record in pending}
    names |= {gates.RATE + record.task for record in pending}
    known = gates.read(executor, names | {it.gate for it in places.values() if it.gate})
    return {it.key: _why(executor, it, places.get(it.key), known) for it in pending}


def of_gate(gate: Gate) -> str:
    kind, _, name = gate.name.partition(":")
    if gate.name.startswith(gates.RESTORE):
        return (
            f"a person to resume {name}: Postgres went back in time before {_at(gate.paused_at)}, "
            "so it may have been applied already"
        )
    if gate.paused_at:
        return f"a person to resume {name}, which {gate.paused_by} paused at {_at(gate.paused_at)}"
    if gate.tripped_at:
        return (
            f"a probe of {name} to succeed: its breaker holds it, after {gate.failures} ambiguous "
            "endings in a row"
        )
    if gate.is_throttled:
        return f"the rate key {name!r}, which is throttled until {_at(gate.throttled_until)}"
    if gate.most and gate.period:
        return f"its turn under the rate key {name!r}, at {Rate(gate.most, gate.period)}"
    return f"its turn, now that the {kind} {name} is no longer held"


def _why(
    executor: Executor, record: Record, place: Whereabouts | None, known: dict[str, Gate]
) -> str:
    return f"It waits for {_what(executor, record, place, known)}."


def _what(
    executor: Executor, record: Record, place: Whereabouts | None, known: dict[str, Gate]
) -> str:
    if record.due_at and not record.is_due:
        return _later(record, record.due_at)
    if record.parent:
        return f"its workflow, {record.parent!r}"
    if place is None:
        return "the sweeper, to give it a new message"
    held_at = [place.gate] if place.state == MessageState.HELD else []
    for name in (*held_at, gates.TASK + record.task, gates.RATE + record.task):
        if (gate := known.get(name or "")) and (gate.is_closed or name in held_at):
            return of_gate(gate)
    if place.error:
        return f"a worker that can take it. {place.error.rstrip('.')}"
    if place.state == MessageState.PARKED and record.concurrency_key:
        holder = f", which {place.seat_holder!r} holds" if place.seat_holder else ""
        return f"a seat under the concurrency key {record.concurrency_key!r}{holder}"
    if place.is_debounced and (earlier := debounce.run_before(executor, record)):
        return f"the run before it, {earlier.key!r}"
    return f"a worker of the queue {place.queue!r}" if place.queue else "a worker"


def _later(record: Record, due_at: datetime) -> str:
    if record.waits_for:
        has_an_end = (due_at - record.now).total_seconds() <= LONGEST_WAIT
        return record.waits_for + (f", until {_at(due_at)}" if has_an_end else "")
    return f"its {'next try' if record.attempt else 'time'}, at {_at(due_at)}"


def _at(moment: datetime | None) -> str:
    return moment.isoformat(" ", "seconds") if moment else "some time"
