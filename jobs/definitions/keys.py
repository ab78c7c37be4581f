"""Operation keys: what is one, how a call gets one, and what is derived from it."""

import hashlib
import re
import string
from collections.abc import Collection, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from ..errors import InvalidKey
from .spelling import in_utc, plain

LONGEST_KEY = 255
LONGEST_SUBJECT = LONGEST_KEY - 15  # of a debounced task, whose runs add their number
# Below it lie the generations of operations that 0.1.0 recorded, which began at 0.
LOWEST_FIRST_GENERATION = 2**20
_UNDO = "#undo"
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")
_PATH_PART = re.compile(r"\.(\w+)|\[([^\]]+)\]")
_FIELD = re.compile(rf"(\w+)((?:{_PATH_PART.pattern})*)")


def valid_key(key: object, longest: int = LONGEST_KEY) -> str:
    if not isinstance(key, str):
        raise InvalidKey(f"A key must be a string, not {type(key).__name__}.")
    if not key.strip() or len(key) > longest:
        raise InvalidKey(
            f"A key must have 1 to {longest} characters, not all blank; this one has {len(key)}. "
            "Build it from an id, or hash the long part."
        )
    if found := _CONTROL.search(key):
        raise InvalidKey(f"The key {key!r} holds the control character {found[0]!r}. Remove it.")
    return str.__str__(key)


def valid_name(name: object) -> str:
    """Of a step, a sleep or a signal."""
    try:
        return valid_key(name)
    except InvalidKey as error:
        raise InvalidKey(str(error).replace(" key ", " name ", 1)) from None


def stored_key(key: object) -> str:
    """A key to look up, which may be a step's."""
    return valid_key(key, 2 * LONGEST_KEY + len(f"#{_UNDO}"))


def step_key(parent: str, name: object) -> str:
    return f"{parent}#{valid_name(name)}"


def undo_key(step: str) -> str:
    return step + _UNDO


def idempotency_key(key: str, generation: int) -> str:
    """Format 1. Providers remember these, so the derivation can never change under its prefix."""
    return "op1_" + hashlib.sha256(f"{generation}:{key}".encode()).hexdigest()[:40]


@lru_cache(maxsize=16)
def first_generation(namespace: str) -> int:
    """Where an installation's operations start counting, which parts its keys from any other's.

    It is kept in each row, so no later setting or release changes an operation's provider key. The
    SQL function of this name does the same sum.
    """
    number = int(hashlib.sha256(namespace.encode()).hexdigest()[:15], 16)
    return LOWEST_FIRST_GENERATION + number % (2**31 - 2 * LOWEST_FIRST_GENERATION)


class Spelling(Enum):
    AS_GIVEN = auto()
    PLAIN = auto()  # equal values alike, except for a moment in a format, which shows local time
    EXACT = auto()  # equal values alike


class KeyTemplate:
    """A format string over a task's parameters, such as `charge:{order[id]}`."""

    def __init__(self, template: str, parameters: Collection[str]) -> None:
        self._template = template
        try:
            parsed = list(string.Formatter().parse(template))
        except ValueError as error:
            raise InvalidKey(f"The key template {template!r} is malformed: {error}.") from None
        self._parts = [
            (literal, self._field(field, parameters), spec or "", conversion)
            for literal, field, spec, conversion in parsed
        ]
        if all(field is None for _, field, _, _ in self._parts):
            raise InvalidKey(
                f"The key template {template!r} has no field, so every call would be the same "
                f"operation. Add one, such as {{{next(iter(parameters), 'an_id')}}}."
            )
        valid_key("".join(literal for literal, *_ in self._parts) + "x")

    def _field(self, field: str | None, parameters: Collection[str]) -> tuple[str, ...] | None:
        if field is None:
            return None
        match = _FIELD.fullmatch(field)
        if not match or match[1] not in parameters:
            raise InvalidKey(
                f"The key template {self._template!r} has the field {{{field}}}, which is not a "
                f"parameter of the task. It has: {', '.join(parameters) or 'none'}."
            )
        return (match[1], *(name or item for name, item in _PATH_PART.findall(match[2])))

    def __call__(self, arguments: Mapping[str, Any], how: Spelling) -> str:
        key = ""
        for literal, path, spec, conversion in self._parts:
            key += literal + self._text(path, spec, conversion, arguments, how) if path else literal
        return key

    def _text(
        self,
        path: tuple[str, ...],
        spec: str,
        conversion: str | None,
        arguments: Mapping[str, Any],
        how: Spelling,
    ) -> str:
        try:
            value = arguments[path[0]]
            for part in path[1:]:
                value = _inside(value, part)
            if how is not Spelling.AS_GIVEN:
                value = plain(value)
                if getattr(value, "tzinfo", None) and (how is Spelling.EXACT or not spec):
                    value, spec = in_utc(value), ""
            if problem := _unfit(value):
                raise ValueError(problem)
            if type(value) is float and value.is_integer() and not spec:
                value = int(value)  # JSON from other languages does not tell 7 from 7.0
            return format(
                string.Formatter().convert_field(value, conversion) if conversion else value, spec
            )
        except (LookupError, AttributeError):
            problem = "it is missing"
        except (ValueError, TypeError) as error:
            problem = str(error)
        raise InvalidKey(
            f"The key {self._template!r} cannot be made from {'.'.join(path)}: {problem}. "
            "Pass a value that identifies this operation."
        )


def _inside(value: Any, part: str) -> Any:
    # A model is a dict by the time that it reaches a worker, so `.id` and `[id]` are the same.
    if isinstance(value, Mapping):
        return value[part]
    if isinstance(value, list | tuple) and part.isdigit():
        return value[int(part)]
    return getattr(value, part)


def _unfit(value: object) -> str | None:
    if type(value) is int:
        return None
    if value is None:
        return "it is None"
    if isinstance(value, str | bytes):
        return None if value.strip() else "it is empty"
    kind = type(value)
    if (
        isinstance(value, Collection)
        or callable(value)
        or (kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__)
    ):
        return f"a {kind.__name__} has no stable text"
    return None
