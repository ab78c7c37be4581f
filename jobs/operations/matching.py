"""Whether a call is the one that its key was first used for."""

from ...models.operations import Record
from ..base.codec import Receipts
from ..definitions import digests
from ..definitions.task import Call, Definition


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
