"""A task's place in a chord that Postgres counts.

It travels where Celery keeps the chord's body, and in the shape of a signature. So Celery hands it
on through chains, retries and replacements, and a worker of the first release finds it harmless.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..names import PLACE_TASK
from . import trees


class Place(NamedTuple):
    join_id: str
    number: int

    def as_option(self) -> dict[str, Any]:
        signature = {"task": PLACE_TASK, "args": list(self), "kwargs": {}, "options": {}}
        return {**signature, "subtask_type": None, "immutable": True}


def place_of(chord: object) -> Place | None:
    is_place = isinstance(chord, Mapping) and chord.get("task") == PLACE_TASK
    return Place(*chord["args"]) if is_place else None  # type: ignore[index]


def places_in(canvas: Any) -> list[Place]:
    found = (place_of(trees.options_of(part).get("chord")) for part in trees.walk(canvas))
    return [place for place in found if place]
