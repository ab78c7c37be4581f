"""Text from users and from exceptions, made fit to be stored."""

import re

from ..errors import InvalidCall
from .redaction import known_secrets, redact

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_LONGEST_ERROR = 2_000
_MOST_MEMBERS = 5
# Redaction reads this far past the cut, so that no secret is cut in two and missed.
_MARGIN = 10_000


def storable(text: str) -> str:
    """Postgres refuses NUL, and UTF-8 has no lone surrogates."""
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def shortened(text: str, longest: int = _LONGEST_ERROR) -> str:
    """Storable, free of secrets, and of bounded length."""
    clean = storable(redact(text[: longest + _MARGIN], known_secrets()))
    return clean if len(clean) <= longest else f"{clean[:longest]}..."


def members(error: BaseException) -> list[BaseException]:
    """What a group holds, at any depth; or else the error itself."""
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [member for inner in error.exceptions for member in members(inner)]


def describe(error: BaseException) -> str:
    try:
        detail = str(error)
        if isinstance(error, BaseExceptionGroup):  # its own text only counts them
            detail += ": " + "; ".join(map(describe, members(error)[:_MOST_MEMBERS]))
    except Exception:
        detail = ""
    name = type(error).__name__
    return shortened(f"{name}: {detail}" if detail else name)


def person(by: object) -> str:
    if not isinstance(by, str) or not by.strip() or len(by) > 255:
        raise InvalidCall("`by` must name who decides, in 1 to 255 characters.")
    return storable(by)
