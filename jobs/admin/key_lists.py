"""From a list that a person has exported or pasted to the operations that it names."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from ...models.states import State
from ..base.phrases import listed
from ..errors import InvalidKey, NotFound
from ..snapshots import Operation
from .operations import Operations
from .overview import Criteria, Overview

_PROVIDER_KEY = "op1_"


def named_in(text: str, operations: Operations, overview: Overview) -> list[Operation]:
    """A line that names nothing stops all: the rest of a wrong list cannot be trusted."""
    lines = dict.fromkeys(each for each in text.split("\n") if each.strip())
    if not lines:
        raise NotFound("The list of keys is empty. Check that the export worked.")
    found = {}
    for each in lines:
        # A key may itself begin or end with a space or a quote.
        for name in dict.fromkeys([each, each.strip(), each.strip().strip('"')]):
            with suppress(InvalidKey):
                if operation := operations.get(name):
                    found[each] = light(operation)
                    break
    missing = {each.strip().strip('"'): each for each in lines if each not in found}
    for operation in _with_provider_keys(overview, missing):
        found[missing.pop(operation.idempotency_key)] = light(operation)
    if missing:
        names = listed([repr(name[:100]) for name in missing])
        raise NotFound(f"No operation has the key {names}. Nothing was changed.")
    return list({found[each].key: found[each] for each in lines if each in found}.values())


def _with_provider_keys(overview: Overview, names: Iterable[str]) -> Iterator[Operation]:
    """Most are among the unknown, and one pass over those is quicker than a search for each."""
    wanted = {name for name in names if name.startswith(_PROVIDER_KEY)}
    searches = (Criteria(text=name) for name in sorted(wanted) if name in wanted)
    for criteria in chain([Criteria(state=State.OUTCOME_UNKNOWN)] if wanted else [], searches):
        for operation in overview.find_all(criteria):
            if operation.idempotency_key in wanted:
                wanted.remove(operation.idempotency_key)
                yield operation


def light(operation: Operation) -> Operation:
    return replace(operation, args=[], kwargs={}, result=None)
