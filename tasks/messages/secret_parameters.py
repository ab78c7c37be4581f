"""Which positional arguments of a Celery task are secret."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from ...jobs.base.masking import SecretPositions, layout_of, secrets_among
from ...jobs.definitions.parameters import signature_of


@lru_cache(maxsize=4096)
def layout(task: Any) -> str:
    try:
        return layout_of(signature_of(task.run))
    except (TypeError, ValueError):  # a built-in, whose parameters have no names
        return ""


@lru_cache(maxsize=4096)
def positions(task: Any) -> SecretPositions:
    """None is known for a task that this process lacks."""
    return SecretPositions([] if task is None else [layout(task)])


def secrets_of(task: Any, requests: Iterable[Any]) -> Iterator[str]:
    for request in requests:
        yield from secrets_among(request.args or (), request.kwargs or {}, positions(task))
