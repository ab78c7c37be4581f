"""Records what a worker's commit changes, and whether that is more than a placeholder."""

from collections.abc import Sequence

from ..checkouts.git import Entry, Git
from ..evidence import Findings
from ..judge.placeholders import is_marker, is_placeholder, is_value
from ..processes.output import Output
from .file_roles import Layout

DIFF = ("diff-tree", "--patch", "--find-renames", "--no-ext-diff", "--no-textconv", "--no-color")
_NOT_BY_LINES = ("Binary files ", "old mode ", "rename from ", "deleted file mode ")


def describe(git: Git, base: str, commit: str, layout: Layout, diff: Output) -> Findings:
    entries = git.differences(base, commit)
    for block in git.stream(*DIFF, base, commit):
        diff.write(block)
    text = diff.text()
    return Findings(
        base_commit=base,
        commit=commit,
        diff=text,
        changes=tuple(map(layout.change, entries)),
        delivered=not diff.is_whole or _is_work(entries, text),
    )


def _is_work(entries: Sequence[Entry], diff: str) -> bool:
    if any(entry.status == "A" and is_marker(entry.path) for entry in entries):
        return True
    added, removed, in_hunk = [], [], False
    for line in diff.split("\n"):
        if line.startswith(("diff --git ", "@@")):
            in_hunk = line.startswith("@@")
        elif not in_hunk and line.startswith(_NOT_BY_LINES):
            return True
        elif in_hunk and line[1:].strip():
            added += [line[1:]] if line.startswith("+") else []
            removed += [line[1:]] if line.startswith("-") else []
    if not is_placeholder("\n".join(added)):
        return True
    # Taking lines out is work, and so is putting a value in their place. Leaving "TODO" is not.
    return bool(removed) and (all(map(is_value, added)) or is_placeholder("\n".join(removed)))
