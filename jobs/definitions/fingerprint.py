"""Text that is equal exactly for equal values, and the fingerprints of format 1.

Digests of both are stored for ever, so neither text can change. An operation has a fingerprint of
format 1 if 0.1.0 recorded it, and that is all there is to compare once its arguments are erased.
"""

import datetime as dt
import decimal
import enum
import hashlib
import types
import uuid
from collections.abc import Callable, Iterator, Mapping, Set
from json.encoder import encode_basestring_ascii
from typing import Any

from ..errors import InvalidCall
from .spelling import in_utc, plain

# Gives plain data for a type that the application has taught its serialiser, or raises TypeError.
Simplify = Callable[[Any], Any]

SCALARS = frozenset({str, int, float, bool, type(None)})


def canonical(value: Any, simplify: Simplify) -> str:
    """Whatever the order in a dict or a set, the zone of a moment or the type of a number."""
    return _text(value, simplify, _respelled)


def first_canonical(value: Any, simplify: Simplify) -> str:
    return _text(value, simplify, lambda value: value)


def first_fingerprint(task: str, arguments: Mapping[str, str]) -> str:
    """`arguments` are by parameter name, from `first_canonical`."""
    text = repr(task) + "".join(f",{name!a}={arguments[name]}" for name in sorted(arguments))
    return "1:" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _respelled(value: Any) -> Any:
    return in_utc(plain(value))


def _text(value: Any, simplify: Simplify, respell: Callable[[Any], Any]) -> str:
    if type(value) is int:
        return hex(value)
    if type(value) not in SCALARS:
        value = respell(value)
    if isinstance(value, enum.Enum):
        return _text(value.value, simplify, respell)
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return hex(int(value))
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, list | tuple):
        return f"[{','.join([_text(item, simplify, respell) for item in value])}]"
    if isinstance(value, Mapping):
        pairs = [
            f"{_text(k, simplify, respell)}:{_text(v, simplify, respell)}" for k, v in value.items()
        ]
        return f"{{{','.join(sorted(pairs))}}}"
    if isinstance(value, Set):
        return f"set({','.join(sorted(_text(item, simplify, respell) for item in value))})"
    return _object_text(value, simplify, respell)


def _object_text(value: Any, simplify: Simplify, respell: Callable[[Any], Any]) -> str:
    if isinstance(value, bytes | bytearray):
        return f"bytes({value.hex()})"
    if isinstance(value, dt.date | dt.time):
        return f"time({value.isoformat()})"
    if isinstance(value, decimal.Decimal):
        exact = (
            value.as_integer_ratio() if abs(value.adjusted()) < 100 and value.is_finite() else value
        )
        return f"decimal({exact})"
    if isinstance(value, uuid.UUID):
        return f"uuid({value.hex})"
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return f"name({value.__module__}.{value.__qualname__})"
    try:
        parts = simplify(value)
    except TypeError:
        # What pickle would write, without its bytes, which differ between equal values.
        parts = [list(p) if isinstance(p, Iterator) else p for p in value.__reduce_ex__(2)]
    return f"object({_text(parts, simplify, respell)})"


def is_plain_data(values: Any, deepest: int) -> bool:
    """Whether JSON would give these values back unchanged. Refuses ones nested too deep."""
    is_plain = True
    level = [value for value in values if type(value) not in SCALARS]
    for _ in range(deepest):
        if not level:
            return is_plain
        inner: list[Any] = []
        # By identity, or a value that holds itself twice would double at every level.
        for value in {id(value): value for value in level}.values():
            if isinstance(value, Mapping):
                is_plain = (
                    is_plain and type(value) is dict and all(type(key) is str for key in value)
                )
                inner += value.values()
            elif isinstance(value, list | tuple | Set):
                is_plain = is_plain and type(value) is list
                inner += value
            else:
                is_plain = False
        level = [value for value in inner if type(value) not in SCALARS]
    if any(isinstance(value, Mapping | list | tuple | Set) for value in level):
        raise InvalidCall(
            f"The arguments are nested more than {deepest} levels deep. "
            "Pass an id instead, or raise the max_argument_depth setting."
        )
    return is_plain and not level
