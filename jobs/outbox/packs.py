"""Which of the rows that a relay has taken may share a message."""

from collections import defaultdict
from collections.abc import Callable

from ...models import outbox_relay
from ...models.outbox import Outgoing
from ...models.outbox_relay import Taken
from ...models.postgres.database import Database
from ..definitions.task import Definition
from .broker import Broker, Packing
from .paces import PackSizes

_MOST_BYTES_ALONG = 8 * 2**20
# What is taken along goes ahead of other tasks. This is ten seconds of one process's work.
_MOST_FULL_PACKS = 100


def plan_packs(
    database: Database,
    broker: Broker,
    sizes: PackSizes,
    definition_of: Callable[[str], Definition | None],
    batch: Taken,
) -> tuple[Taken, dict[int, Packing]]:
    """The first in a concurrency key's line takes along those that wait behind it."""
    by_task: dict[str, list[Outgoing]] = defaultdict(list)
    for row in batch.messages:
        if row.key is not None and row.may_be_packed:
            by_task[row.message.task].append(row)
    packing: dict[int, Packing] = {}
    for task, rows in by_task.items():
        definition = definition_of(task)
        in_a_row = definition is not None and definition.runs_in_a_row
        most = sizes.of(task, None if in_a_row else len(rows))
        if most == 1:
            continue
        fit = [row for row in rows if broker.may_pack(row)]
        if not in_a_row:
            packing.update(dict.fromkeys((row.id for row in fit), Packing(most)))
        elif fit:
            most = max(most * _MOST_FULL_PACKS // max(len(fit), _MOST_FULL_PACKS), 1)
            batch, keys = outbox_relay.take_along(database, batch, fit, most, _MOST_BYTES_ALONG)
            packing.update({id_: Packing(most, key) for id_, key in keys.items()})
    return batch, packing
