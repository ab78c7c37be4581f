"""Tells work from a stand-in for it. The whole is judged: one real part makes it work."""

import re
from collections.abc import Mapping
from pathlib import PurePath

# A line of filler has one of the empty words, and besides them only words that go with them.
_EMPTY_WORDS = frozenset(
    """
    complete completed done dummy finished fixme later lorem na none nothing null ok okay
    placeholder soon stub succeeded success successful successfully tbd todo wip xxx yet
    """.split()  # noqa: SIM905
)
_COMPANIONS = frozenset(
    """
    a all and be been code coming content do everything file fix goes has have here i implement
    implementation implemented ipsum is it job me not now status task text the this to was work
    """.split()  # noqa: SIM905
)
_EMPTY_PHRASES = frozenset({"n a", "to do", "fix me", "not implemented", "work in progress"})
_PROMISE = re.compile(r"\W*(?:todo|fixme|tbd|wip|xxx)\s*[:(-]", re.IGNORECASE)
_VALUE = re.compile(r"""\b(?:ok|null|none)\b|\w["']?: *\S""", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")
_DECORATION = frozenset(" \t\r\n.…#/*-_!<>?✓✔✅👍")
# Files that do their job by being there.
_MARKERS = frozenset({"__init__.py", "py.typed", ".gitkeep", ".keep", ".nojekyll"})


def is_placeholder(text: str) -> bool:
    """Whether every line is blank, filler such as "done", or a promise such as "TODO: write"."""
    return all(_is_placeholder_line(line) for line in text.splitlines())


def is_value(line: str) -> bool:
    """Whether a line of filler could as well be data, as `status: ok` and `null` could."""
    return bool(_VALUE.search(line)) and not _PROMISE.match(line)


def is_marker(path: str | PurePath) -> bool:
    return PurePath(path).name in _MARKERS


def holds_substance(data: object) -> bool:
    """Whether JSON data says anything: `{"rows": 0}` does, and `{"status": "ok"}` does not."""
    if isinstance(data, Mapping):
        return any(
            not is_placeholder(key) if isinstance(value, bool) else holds_substance(value)
            for key, value in data.items()
        )
    if isinstance(data, list):
        return any(map(holds_substance, data))
    if isinstance(data, str):
        return not is_placeholder(data)
    return data is not None and not isinstance(data, bool)


def _is_placeholder_line(line: str) -> bool:
    words = _WORD.findall(line.lower())
    if not words:
        return _DECORATION.issuperset(line)
    if _PROMISE.match(line) or " ".join(words) in _EMPTY_PHRASES:
        return True
    is_code = "=" in line or "(" in line
    own_words = set(words) - _COMPANIONS
    return not is_code and bool(own_words) and own_words <= _EMPTY_WORDS
