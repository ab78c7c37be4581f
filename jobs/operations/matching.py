"""Whether a call is the one that its key was first used for."""

from collections.abc import Mapping
from datetime import date, time
from typing import Any

from ...models.operations import Record
from ..base.codec import Receipts
from ..definitions import digests
from ..definitions.spelling import in_utc, plain
from ..definitions.task import Call, Definition
from ..errors import InvalidCall


def is_same_task(first: Record, task: str, definition: Definition | None) -> bool:
    is_known = definition.answers_to(first.task) if definition else first.task == task
    return is_known and first.parent is None


def differences(
    first: Record, definition: Definition, call: Call, made: str | None, receipts: Receipts
) -> list[str] | None:
    """The parameters that differ, or None if they do and nothing tells which.

    `made` are the call's digests, if it has them already.
    """
    made = made or definition.digests_of(*call)
    if first.digests is not None:
        return digests.differences(first.digests, made)
    parameters = definition.parameters
    if stored := receipts.arguments(first.arguments_type, first.arguments):
        return digests.differences(parameters.digests_of_stored(*stored), made)
    ours = parameters.first_fingerprint(first.task, parameters.given(*call))
    return [] if ours == first.fingerprint else None


def retyped(
    first: Record, definition: Definition, call: Call, names: list[str], receipts: Receipts
) -> bool:
    """Whether these parameters read the same in both calls, so that only types differ."""
    stored = receipts.arguments(first.arguments_type, first.arguments)
    if stored is None:
        return False
    try:
        one, other = ({**made[1], **definition.bind(*made)} for made in (stored, call))
        return all(_reads_alike(one[name], other[name]) for name in names)
    except (InvalidCall, KeyError, RecursionError, TypeError, ValueError):  # another version's call
        return False


def _reads_alike(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_reads_alike(one[k], other[k]) for k in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_reads_alike, one, other))
    return not _readings(one).isdisjoint(_readings(other))


def _readings(value: Any) -> set[str]:
    forms = value, in_utc(plain(value))
    return {
        *map(str, forms),
        *(each.isoformat() for each in forms if isinstance(each, date | time)),
    }
