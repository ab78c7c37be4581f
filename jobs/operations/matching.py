"""Whether a call is the one that its key was first used for, and running it as it was made."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...models.operations import Record
from ..base.codec import Receipts
from ..definitions import digests
from ..definitions.policy import Effect, stored_policy
from ..definitions.spelling import in_utc, plain, with_timestamps_respelled
from ..definitions.task import Call, Definition
from ..errors import InvalidCall, InvalidKey, KeyConflict, WrongArguments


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


def as_made(first: Record, definition: Definition, call: Call) -> Call:
    """With the defaults that its sender had, where a deploy has changed them."""
    parameters, (args, kwargs) = definition.parameters, call
    if first.digests is None or not parameters.defaults:
        return call
    with suppress(WrongArguments):  # it will not run here
        if kept := parameters.kept_defaults(first.digests, parameters.given(args, kwargs)):
            return args, {**kwargs, **kept}
    return call


def digests_as_run(first: Record, definition: Definition, call: Call) -> str | None:
    """What later calls are compared with, once this worker has filled in the rest.

    Raises `InvalidCall` if that would make it another operation.
    """
    if definition.debounce or not (
        first.digests and definition.parameters.may_take_defaults(*call)
    ):
        return None
    has_steps = first.attempt > 0 and stored_policy(first.policy).effect is Effect.STEPS
    revised, has_changed = digests.revised(
        first.digests, definition.digests_of(*call), may_be_applied=first.maybe_applied or has_steps
    )
    if has_changed:
        try:
            definition.key_of(*call, first.key, first.task_id)
        except (InvalidKey, KeyConflict):
            raise InvalidCall(
                f"The key {first.key!r} was made from a default that {definition.name} no longer "
                "has. Run a worker that has it, or cancel the operation."
            ) from None
    return revised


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
    texts = {str(value), str(in_utc(plain(value)))}
    return texts | {with_timestamps_respelled(text)[0] for text in texts}
