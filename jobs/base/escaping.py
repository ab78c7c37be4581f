"""Makes users' text unable to move the cursor, restyle the terminal or reorder a line."""

import re
import shlex

# Controls, line separators, direction overrides and lone surrogates.
_DISTURBING = "\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_A_LINE = re.compile(f"[\t\n{_DISTURBING}]")
_IN_PARAGRAPHS = re.compile(f"[{_DISTURBING}]")
# JUnit reports spell the escape character out, as #x1B.
_STYLE = re.compile(r"(?:\x1b|#x1B)\[[0-9;?]*[A-Za-z]")


def as_printed(text: str) -> str:
    """A program's output without its colours, and with each redrawn line on one of its own."""
    return _STYLE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def line(text: str) -> str:
    return _IN_A_LINE.sub(_spelled, text)


def paragraphs(text: str) -> str:
    """Like `line`, but tabs and line ends stay."""
    return _IN_PARAGRAPHS.sub(_spelled, text.replace("\r\n", "\n"))


def quoted(word: str) -> str:
    """For a shell, which must get the very same word from what `line` prints."""
    if not _IN_A_LINE.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{_IN_A_LINE.sub(_as_bytes, escaped)}'"


def _as_bytes(match: re.Match[str]) -> str:
    return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="replace"))


def _spelled(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
