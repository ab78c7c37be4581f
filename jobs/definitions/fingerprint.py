"""What makes two calls the same call.

Fingerprints are stored for ever, so format 1 can never change under its prefix.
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

# Gives plain data for a type that the application has taught its serialiser, or raises TypeError.
Simplify = Callable[[Any], Any]

_SCALARS = frozenset({str, int, float, bool, type(None)})


def fingerprint(task: str, arguments: Mapping[str, str]) -> str:
    """`arguments` are canonical, by parameter name."""
    text = repr(task) + "".join(f",{name!a}={arguments[name]}" for name in sorted(arguments))
    return "1:" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def canonical(value: Any, simplify: Simplify) -> str:
    """Text that is equal for equal values, whatever their order in a dict or a set."""
    if type(value) is int:
        return hex(value)
    if isinstance(value, enum.Enum):
        return canonical(value.value, simplify)
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return hex(int(value))
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, list | tuple):
        return f"[{','.join([canonical(item, simplify) for item in value])}]"
    if isinstance(value, Mapping):
        pairs = [f"{canonical(k, simplify)}:{canonical(v, simplify)}" for k, v in value.items()]
        return f"{{{','.join(sorted(pairs))}}}"
    if isinstance(value, Set):
        return f"set({','.join(sorted(canonical(item, simplify) for item in value))})"
    return _canonical_object(value, simplify)


def _canonical_object(value: Any, simplify: Simplify) -> str:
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
        plain = simplify(value)
    except TypeError:
        # What pickle would write, without its bytes, which differ between equal values.
        plain = [list(p) if isinstance(p, Iterator) else p for p in value.__reduce_ex__(2)]
    return f"object({canonical(plain, simplify)})"


def is_plain_data(values: Any, deepest: int) -> bool:
    """Whether JSON would give these values back unchanged. Refuses ones nested too deep."""
    plain = True
    level = [value for value in values if type(value) not in _SCALARS]
    for _ in range(deepest):
        if not level:
            return plain
        inner: list[Any] = []
        # By identity, or a value that holds itself twice would double at every level.
        for value in {id(value): value for value in level}.values():
            if isinstance(value, Mapping):
                plain = plain and type(value) is dict and all(type(key) is str for key in value)
                inner += value.values()
            elif isinstance(value, list | tuple | Set):
                plain = plain and type(value) is list
                inner += value
            else:
                plain = False
        level = [value for value in inner if type(value) not in _SCALARS]
    if any(isinstance(value, Mapping | list | tuple | Set) for value in level):
        raise InvalidCall(
            f"The arguments are nested more than {deepest} levels deep. "
            "Pass an id instead, or raise the max_argument_depth setting."
        )
    return plain and not level
