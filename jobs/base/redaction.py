"""Takes secrets out of text before it is stored, logged or sent.

Every pattern is anchored on a literal and bounded, so hostile text is handled in linear time.
"""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = "[redacted]"

# Hiding the values of CI=1 or NODE_ENV=test would protect nothing, and shred the text.
SHORTEST_SECRET = 4
_ORDINARY = frozenset({"true", "false", "none", "test", "debug", "development", "production"})
# No secret is followed further than this, which bounds what a stream holds back.
LONGEST_SECRET = 16_384

_TOKENS = (
    r"gh[pousr]_[A-Za-z0-9]{20,}",
    r"github_pat_\w{20,}",
    r"glpat-[\w-]{20,}",
    r"sk-[\w-]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{10,}",
    r"whsec_[A-Za-z0-9]{20,}",
    r"xox[abeprs]-[\w-]{10,}",
    r"xapp-[\w-]{20,}",
    r"A[KS]IA[A-Z0-9]{16}",
    r"AIza[\w-]{35}",
    r"ya29\.[\w-]{20,}",
    r"npm_[A-Za-z0-9]{30,}",
    r"pypi-[\w-]{40,}",
    r"hf_[A-Za-z0-9]{30,}",
    r"eyJ[\w-]{8,512}+\.eyJ[\w-]{8,8192}+\.[\w-]*",
)
_KEY_START = r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_KEY_BODY = rf"(?>(?:[^-]|-(?!----)){{1,{LONGEST_SECRET}}})"

# Group 1 of each pattern is context, which stays. The rest of the match goes.
_SHAPES = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"({_KEY_START}){_KEY_BODY}",
        # A password may hold an unescaped slash, but "host:8080/path@2" holds no password.
        r"(://[^\s:/]{0,128}+:)(?:[^\s/]{1,1024}(?=@)|(?!\d+/)[^\s\"'@]{1,256}+(?=@))",
        r"((?i:password)=)(?:'[^'\n]{1,256}'|[^\s&;,)\"']+)",
        r"([?&](?i:(?:access_|api_|auth_)?token|api_?key|(?:client_)?secret)=)[^\s&\"']+",
        r"((?i:authorization)[\"']?: ?[\"']?(?i:basic|token) |\bBearer )[\w.~+/=-]{8,}",
        rf"()(?<![A-Za-z0-9])(?:{'|'.join(_TOKENS)})",
    )
)
_OPEN_KEY = re.compile(rf"{_KEY_START}(?:{_KEY_BODY})?\Z")


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Returns `text` without the given values, URL passwords and the common token shapes."""
    return Redactor(secrets)(text)


class Redactor:
    """`redact` with its secrets prepared once, for many texts."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._values = {spelling for secret in secrets for spelling in _spellings(secret)}

    def __call__(self, text: str) -> str:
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
        found = [(match.end(1), match.end()) for shape in _SHAPES for match in shape.finditer(text)]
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
        open_key = _OPEN_KEY.search(held, 0, cut)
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
    """A secret line by line, since a diff marks each line, and as URLs and JSON escape it."""
    lines = {line.strip() for line in secret.splitlines()}
    escaped = {json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")}
    if len(secret.strip()) < SHORTEST_SECRET or secret.lower() in _ORDINARY:
        return set()
    return {spelling for spelling in lines | escaped if len(spelling) >= SHORTEST_SECRET}
