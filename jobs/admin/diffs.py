"""A worker's diff, file by file, so that one large file hides no other."""

import codecs
import re
from dataclasses import dataclass

from ..pipelines.evidence import Findings

_STATUSES = {"A": "added", "M": "modified", "D": "deleted", "T": "type changed"}
_FILE = re.compile(r"^(?=diff --git |\[onceproof\] [\d,]+ bytes left out$)", re.MULTILINE)
_RENAMED = re.compile(r"^rename (?:from|to) (.*)$", re.MULTILINE)
_Stored = tuple[list[tuple[str, str]], bool]


@dataclass(frozen=True)
class FileDiff:
    path: str
    status: str
    role: str  # in the proof, such as "test". Earlier releases recorded none
    # Each with its kind: file, hunk, added, removed or same. Empty if none of them was stored.
    lines: list[tuple[str, str]]
    is_whole: bool

    def count(self, kind: str) -> int:
        return sum(its_kind == kind for its_kind, _ in self.lines)


def by_file(work: Findings) -> list[FileDiff]:
    """Every changed file, also those that `max_output_bytes` has cut out of the diff."""
    absent: _Stored = [], False
    found: dict[str, _Stored] = {}
    parts = _FILE.split(work.diff)
    for part, following in zip(parts, [*parts[1:], ""], strict=True):
        if part.startswith("diff --git "):
            for path in _paths(part):
                # A change of type comes in two parts.
                lines = found.get(path, absent)[0] + _marked(part)
                found[path] = lines, not following.startswith("[onceproof]")
    return [
        FileDiff(it.path, _STATUSES.get(it.status, it.status), it.role, *found.get(it.path, absent))
        for it in work.changes
    ]


def _paths(part: str) -> list[str]:
    header = part.partition("\n@@")[0]
    both = header.partition("\n")[0].removeprefix("diff --git ")
    renamed = [_unquoted(name) for name in _RENAMED.findall(header)]
    # Without a rename the two names are the same, so the first half of the line is one of them.
    return renamed or [_unquoted(both[: len(both) // 2]).removeprefix("a/")]


def _unquoted(name: str) -> str:
    """Git writes an unusual name as a string of C."""
    if not name.startswith('"'):
        return name
    spelled = codecs.decode(name[1:-1].encode(), "unicode_escape", "replace")
    return spelled.encode("latin-1", "replace").decode(errors="replace")


def _marked(part: str) -> list[tuple[str, str]]:
    marked, in_hunk = [], False
    for line in part.removesuffix("\n").split("\n"):
        in_hunk = in_hunk or line.startswith("@@")
        kind = {"@": "hunk", "+": "added", "-": "removed"}.get(line[:1], "same")
        marked.append((kind if in_hunk else "file", line))
    return marked
