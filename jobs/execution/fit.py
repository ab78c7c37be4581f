"""Whether a recorded call still fits its task. A deploy may have changed the task since."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..definitions.digests import PREFIX
from ..definitions.task import Definition
from ..errors import InvalidCall


def misfit_of(
    definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> InvalidCall | None:
    try:
        definition.bind(args, kwargs)
    except InvalidCall as error:
        return error
    return None


def digests_here(
    definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """They are not the recorded ones if a default has changed, which needs a look."""
    if not definition.parameters.may_take_defaults(args, kwargs):
        return None
    try:
        return definition.digests_of(args, kwargs)
    except InvalidCall:
        return PREFIX
