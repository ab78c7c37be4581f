"""The version of an operation that was on screen, as a form carries it to the decision."""

import json
from collections.abc import Iterable
from dataclasses import replace

from ...jobs.admin.as_seen import Seen, changed
from ...jobs.admin.operations import Operations
from ...jobs.errors import InvalidCall, NotFound
from ...jobs.snapshots import Operation


def recall(seen: Seen, operations: Operations) -> Operation:
    """A snapshot that `resolve` and `retry` refuse if the operation changes from now on."""
    current = operations.get(seen.key)
    if current is None:
        raise NotFound(f"No operation has the key {seen.key!r}.")
    if (current.task_id, current.revision) != (seen.task_id, seen.revision):
        raise changed(seen.key, current.state)
    return replace(current, args=[], kwargs={}, result=None)


def dump(operations: Iterable[Operation | Seen]) -> str:
    return json.dumps([Seen(each.key, each.task_id, each.revision) for each in operations])


def load(fields: Iterable[str], most: int) -> list[Seen]:
    try:
        found = [Seen(*entry) for field in fields for entry in json.loads(field)]
    except (ValueError, TypeError, RecursionError):
        found = None
    if found is None or any(list(map(type, seen)) != [str, str, int] for seen in found):
        raise InvalidCall("The form is damaged. Load the page again.")
    if not 0 < len(found := list(dict.fromkeys(found))) <= most:
        raise InvalidCall(f"Tick from 1 to {most:,} operations.")
    return found
