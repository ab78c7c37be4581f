"""A step's error as text, and back again, so that a replay raises what the first run saw.

Nothing is imported or unpickled: a class that this process lacks gives way to its nearest base.
"""

import json
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from .error_parts import blank, fields_of, named_as, reading_as, text_of
from .redacted_errors import redacted_error
from .text import shortened

_LARGEST_VALUE = 4_000
_MOST_VALUES = 32


def dump(error: BaseException | None) -> str | None:
    """Free of secrets, and bounded."""
    if not isinstance(error, Exception):
        return None
    stored: dict[str, Any] = {
        "types": [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)],
        "text": shortened(text_of(error)),
    }
    with suppress(Exception):  # its parts may resist being read
        clean = redacted_error(error)
        if all(map(_is_plain, args := clean.args[:_MOST_VALUES])):
            stored["args"] = args
        fields = list(fields_of(clean).items())[:_MOST_VALUES]
        stored["fields"] = {name: value for name, value in fields if _is_plain(value)}
        # Such as `response.status_code`. A number gives no secret away.
        stored["objects"] = {name: _numbers(it) for name, it in fields if not _is_plain(it)}
    return json.dumps(stored)


def load(text: str) -> Exception:
    stored = json.loads(text)
    fields = {name: SimpleNamespace(**it) for name, it in stored.get("objects", {}).items()}
    fields |= stored.get("fields", {})
    args, known = tuple(stored.get("args", [stored["text"]])), _known_types()
    for name in stored["types"]:
        with suppress(Exception):  # it is not here, or only its own code can make it
            error = blank(known[name], args, fields)
            if not text_of(error) and stored["text"]:
                error = blank(reading_as(known[name], stored["text"]), args, fields)
            assert isinstance(error, Exception)
            return error
    return Exception(stored["text"])


def also_as(error: Exception, kinds: tuple[type[Exception], ...], **fields: Any) -> Exception:
    """A copy that handlers of those types catch too."""
    own, text = type(error), text_of(error)
    others = [kind for kind in kinds if not isinstance(error, kind)]
    fields = fields_of(error) | fields
    methods = {"__str__": lambda _: text, "__reduce__": lambda _: error.__reduce__()}
    for bases in ((own, *others), (*others, own), kinds):
        with suppress(TypeError):  # they do not go together in this order
            copy = blank(named_as(own, bases, methods), error.args, fields)
            assert isinstance(copy, Exception)
            return copy
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _known_types() -> dict[str, type[Exception]]:
    """Of two with one name, the later: a class in a function is made anew by each call."""
    found: dict[str, type[Exception]] = {}
    waiting: list[type[Exception]] = [Exception]
    for kind in waiting:
        if not any(_name(base) == _name(kind) for base in kind.__bases__):  # a copy of ours
            found[_name(kind)] = kind
        waiting += type.__subclasses__(kind)
    return found


def _is_plain(value: object) -> bool:
    try:
        text = json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return len(text) <= _LARGEST_VALUE


def _numbers(value: object) -> dict[str, int]:
    attributes = getattr(value, "__dict__", {}).items()
    numbers = [(name, it) for name, it in attributes if isinstance(it, int) and name[:1] != "_"]
    return dict(numbers[:_MOST_VALUES])
