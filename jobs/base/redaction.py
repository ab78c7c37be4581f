"""Takes secrets out of text before it is stored, logged or sent."""

import copy
import json
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Self
from urllib.parse import quote

from .secret_shapes import LONGEST_SECRET, OPEN_KEY, find, may_hold_secret

MASK = "[redacted]"

# Hiding the values of CI=1 or NODE_ENV=test would protect nothing, and shred the text.
SHORTEST_SECRET = 4
_ORDINARY = frozenset({"true", "false", "none", "test", "debug", "development", "production"})

# Gives the secret arguments of the call that is running. It is asked only when something fails.
secrets_of_call: ContextVar[Callable[[], Iterable[str]] | None] = ContextVar(
    "onceproof_secrets_of_call", default=None
)


def known_secrets() -> Iterable[str]:
    ask = secrets_of_call.get()
    return ask() if ask else ()


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """For errors and output: without the given values, and whatever may be a secret."""
    return Redactor(secrets)(text)


def redact_prose(text: str) -> str:
    """For what somebody wrote, such as feedback or code, where a secret is mostly only named."""
    return Redactor().for_prose()(text)


class Redactor:
    """`redact` with its secrets prepared once, for many texts."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._values = {spelling for secret in secrets for spelling in _spellings(secret)}
        self._is_prose = False

    def for_prose(self) -> Self:
        other = copy.copy(self)
        other._is_prose = True  # noqa: SLF001 - our own class
        return other

    def __call__(self, text: str) -> str:
        if not self._values and not may_hold_secret(text):
            return text
        return self.excerpt(text, 0, len(text))

    def excerpt(self, text: str, start: int, end: int) -> str:
        """`text[start:end]`, also without the parts of secrets that reach in from outside it."""
        pieces = []
        for secret_start, secret_end in self.spans(text):
            if secret_end > start and secret_start < end:
                pieces += [text[start:secret_start], MASK]
                start = secret_end
        return "".join([*pieces, text[start:end]])

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where the secrets are, in order. Overlaps merge, so no secret shields part of another."""
        found = list(find(text, is_prose=self._is_prose))
        for value in self._values:
            start = text.find(value)
            while start >= 0:
                found.append((start, start + len(value)))
                start = text.find(value, start + len(value))
        merged: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged


class RedactingStream:
    """Redacts text that arrives in pieces, holding back whatever a later piece could complete."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._held = ""

    def feed(self, text: str) -> str:
        self._held += text
        if "\n" not in text and "\r" not in text and len(self._held) <= 4 * LONGEST_SECRET:
            return ""
        cut = self._safe_cut()
        ready, self._held = self._held[:cut], self._held[cut:]
        return self._redactor(ready)

    def close(self) -> str:
        ready, self._held = self._held, ""
        return self._redactor(ready)

    def _safe_cut(self) -> int:
        held = self._held
        cut = max(held.rfind("\n"), held.rfind("\r")) + 1
        if len(held) - cut > 4 * LONGEST_SECRET:
            return self._cut_long_line()
        open_key = OPEN_KEY.search(held, 0, cut)
        return open_key.start() if open_key else cut

    def _cut_long_line(self) -> int:
        """Cuts well before the end, where no secret is split or parted from its context."""
        context = 256
        cut = len(self._held) - LONGEST_SECRET - context
        for start, end in reversed(self._redactor.spans(self._held)):
            if start - context < cut < end:
                return end if end < len(self._held) else max(start - context, 0) or end
        return cut


def _spellings(secret: str) -> set[str]:
    """A secret line by line, since a diff marks each, and as URLs, JSON and reprs escape it."""
    lines = {line.strip() for line in secret.splitlines()}
    escaped = {json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, "", errors="replace")}
    if len(secret.strip()) < SHORTEST_SECRET or secret.lower() in _ORDINARY:
        return set()
    return {spelling for spelling in lines | escaped if len(spelling) >= SHORTEST_SECRET}
