"""Makes users' text unable to move the cursor, restyle the terminal or reorder a line."""

import re

# Controls, line separators, direction overrides and lone surrogates.
_DISTURBING = "\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_A_LINE = re.compile(f"[\t\n{_DISTURBING}]")
_IN_PARAGRAPHS = re.compile(f"[{_DISTURBING}]")


def line(text: str) -> str:
    return _IN_A_LINE.sub(_spelled, text)


def paragraphs(text: str) -> str:
    """Like `line`, but tabs and line ends stay."""
    return _IN_PARAGRAPHS.sub(_spelled, text.replace("\r\n", "\n"))


def _spelled(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
