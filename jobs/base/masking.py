"""Hides the secrets among a call's arguments, or in any value, by the names that they have."""

import inspect
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from .redaction import MASK, SHORTEST_SECRET, Redactor
from .secret_shapes import SECRET_WORDS, may_hold_secret

_DEEPEST = 100
_SECRET_NAME = re.compile(
    rf"(?:{SECRET_WORDS})\d*$|(?:pass(?:word|wd|phrase)|secret|api_?key)(?![a-z])"
)
# What is said about a secret is not one.
_ABOUT_A_SECRET = re.compile(r"_(?:ids?|names?|file|path|type|count|length|at|ttl|days)$")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]")
# A string, which may have been cut short; a sign; or a run of anything else.
_PIECE = re.compile(
    r"""'(?>(?:[^'\\]|\\.)*)'?|"(?>(?:[^"\\]|\\.)*)"?|[()\[\]{},=]|: |"""
    r"""[^'"()\[\]{},=:]++(?>(?::(?! )"""
    r"""[^'"()\[\]{},=:]*+)*)|.""",
    re.DOTALL,
)
_SAYS_NOTHING = re.compile(r" *+(?:None|True|False|''|)(?:[,)\]}]|\Z)")
_NESTING = {**dict.fromkeys("([{", 1), **dict.fromkeys(")]}", -1)}
_ANY = Redactor()


class SecretPositions:
    """Which positional arguments are secret, in any of the layouts that a task has had."""

    def __init__(self, layouts: Iterable[str] = ()) -> None:
        names = [pair for layout in layouts for pair in enumerate(layout.split(",")) if pair[1]]
        self._fixed = {position for position, _ in names}
        self._rest = min((position for position, name in names if name[0] == "*"), default=None)

    def __contains__(self, position: object) -> bool:
        return position in self._fixed or (
            self._rest is not None and isinstance(position, int) and position > self._rest
        )

    def __bool__(self) -> bool:
        return bool(self._fixed)


class _Repr(str):
    """Stands in for an object whose repr holds a secret."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def layout_of(signature: inspect.Signature) -> str:
    """The positional parameters, with only the secret ones named: `,password,,*api_keys`."""
    return ",".join(
        f"{'*' * (each.kind is each.VAR_POSITIONAL)}{name}" if is_secret_name(name) else ""
        for name, each in signature.parameters.items()
        if each.kind <= each.VAR_POSITIONAL
    ).rstrip(",")


def is_secret_name(name: object) -> bool:
    if isinstance(name, bytes):
        name = name.decode(errors="replace")
    return isinstance(name, str) and _is_secret_name(name[-100:])


@lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    words = _WORD_BREAK.sub("_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


def masked(value: Any, redactor: Redactor = _ANY) -> Any:
    """`value` without its secrets; the very same object if it has none.

    Each part is redacted by itself, so that none can hide another.
    """
    return _masked(value, redactor, set())


def masked_args(args: Sequence[Any], positions: Container[int]) -> list[Any]:
    return [
        MASK if position in positions and _says_something(value) else masked(value)
        for position, value in enumerate(args)
    ]


def masked_repr(text: str, positions: Container[int] = ()) -> str:
    """Like `masked`, for what is already a repr, or the start of one."""
    if not positions and not may_hold_secret(text):
        return text
    shown, name = [], ""
    depth = position = 0
    hidden_at: int | None = None
    for match in _PIECE.finditer(text):
        piece = match[0]
        if depth == hidden_at and piece in (",", ")", "]", "}"):
            hidden_at = None
        depth += _NESTING.get(piece, 0)
        if hidden_at is not None:
            continue
        shown.append(_ANY(piece) if len(piece) > 2 else piece)
        if depth == 1 and piece == ",":
            position += 1
        if piece in ("=", ": "):
            is_secret = is_secret_name(name.strip(" '\""))
        else:
            begins_argument = depth == 1 and piece in ("(", "[", ",")
            is_secret = begins_argument and position in positions
        if is_secret and not _SAYS_NOTHING.match(text, match.end()):
            shown.append(f"{' ' * (piece == ',')}{MASK!r}")
            hidden_at = depth
        name = piece
    return "".join(shown)


def masked_result(text: str, secrets: Iterable[str]) -> str:
    """Celery's repr of a result, which escapes only quotes and may cut a secret in two."""
    spellings = {each for secret in secrets for each in (secret, secret.replace("'", "\\'"))}
    if spellings and (cut := text.rfind("...")) >= 0:
        for end in {cut, text.rfind("...'")} - {-1}:
            spellings |= {
                secret[:length]
                for secret in spellings
                for length in range(SHORTEST_SECRET, min(len(secret), end + 1))
                if text.endswith(secret[:length], 0, end)
            }
    return Redactor(spellings)(masked_repr(text)) if spellings else masked_repr(text)


def secrets_among(
    args: Sequence[Any], kwargs: Mapping[str, Any], positions: Container[int]
) -> Iterator[str]:
    """The texts that are secret by their names, for where they turn up without those."""
    waiting = [(value, position in positions) for position, value in enumerate(args)]
    waiting.append((kwargs, False))
    seen = set()
    while waiting:
        value, is_secret = waiting.pop()
        if isinstance(value, str) and is_secret:
            yield value
        elif isinstance(value, Mapping | list | tuple) and (id(value), is_secret) not in seen:
            seen.add((id(value), is_secret))
            if isinstance(value, Mapping):
                waiting += [(inner, is_secret_name(name)) for name, inner in value.items()]
            else:
                waiting += [(inner, is_secret) for inner in value]


def _says_something(value: object) -> bool:
    return not (value is None or isinstance(value, bool) or (isinstance(value, str) and not value))


def _masked(value: Any, redactor: Redactor, around: set[int]) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return value if (clean := redactor(value)) == value else clean
    if isinstance(value, bytes):
        clean = redactor(text := value.decode("latin-1"))
        return value if clean == text else clean.encode("latin-1")
    if type(value) not in (list, tuple, set, frozenset) and not isinstance(value, Mapping):
        return _masked_object(value, redactor)
    if id(value) in around or len(around) > _DEEPEST:
        return _Repr("...")
    around.add(id(value))
    try:
        return _masked_parts(value, lambda part: _masked(part, redactor, around))
    finally:
        around.remove(id(value))


def _masked_parts(value: Any, mask: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Mapping):
        parts = [mask(part) for part in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else type(value)(parts)
    fields, is_same, numbers = {}, True, count(2)
    for name, inner in value.items():
        shown = mask(name)
        while shown in fields:  # two secrets as keys must not become one entry
            shown = f"{mask(name)} ({next(numbers)})"
        is_hidden = is_secret_name(name) and _says_something(inner)
        fields[shown] = MASK if is_hidden else mask(inner)
        is_same = is_same and shown is name and fields[shown] is inner
    return value if is_same else fields


def _masked_object(value: object, redactor: Redactor) -> object:
    try:
        text = repr(value)
    except Exception:
        return _Repr(f"<{type(value).__name__}>")
    return value if (clean := redactor(masked_repr(text))) == text else _Repr(clean)
