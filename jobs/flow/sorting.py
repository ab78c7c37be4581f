"""A relay holds what a worker would only hold. In the broker, it would stand before other work."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from ...models.flow import gates, held_messages
from ...models.flow.held_messages import Obstruction
from ...models.outbox import Outgoing
from ...models.outbox_relay import Taken
from ...models.postgres.database import Database
from ..base.codec import Receipts
from ..definitions.task import Definition
from ..errors import InvalidCall
from .pacing import obstruction

# For fewer, asking about their gates would delay every job of an idle system.
_WORTH_ASKING = 20


def hold_at_gates(
    database: Database,
    receipts: Receipts,
    definition_of: Callable[[str], Definition | None],
    batch: Taken,
    *,
    is_likely: bool,
) -> set[int]:
    """The ids of those that are held."""
    tasks = {task: definition_of(task) for task in {row.message.task for row in batch.messages}}
    # A review is opened by a worker, and must not wait for a gate.
    ours = {task: it for task, it in tasks.items() if it and not it.policy.review}
    is_likely = is_likely or any(it.has_rate_key for it in ours.values())
    if len(batch.messages) < _WORTH_ASKING and not is_likely:
        return set()
    before = {
        row.id: list(_gates_of(row, ours[row.message.task], receipts))
        for row in batch.messages
        if row.key is not None and row.message.task in ours
    }
    crowds = Counter(each.gate for some in before.values() for each in some)
    known = gates.read(database, crowds) if crowds else {}

    def holds(each: Obstruction) -> bool:
        gate = known.get(each.gate)
        has_a_line = crowds[each.gate] > 1 or (gate is not None and gate.look_at is not None)
        return bool((gate and gate.is_closed) or (each.most and has_a_line))

    held = {id_: at for id_, some in before.items() if (at := next(filter(holds, some), None))}
    return held_messages.hold_taken(database, held, batch.at) if held else set()


def _gates_of(row: Outgoing, definition: Definition, receipts: Receipts) -> Iterator[Obstruction]:
    yield Obstruction(gates.TASK + definition.name)
    call = receipts.arguments(*row.message.body) if definition.rate_key_varies else ([], {})
    if call is not None:
        with suppress(InvalidCall):  # a worker says what is wrong with it
            yield obstruction(definition.rate_key(*call), definition.rate)
