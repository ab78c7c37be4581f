"""Works out which tests the worker edited. Reports name tests; only the files can tell this."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from ..checkouts.git import Entry, Git
from ..evidence import Edit, Result
from ..judge.id_matching import canonical, enclosing
from ..reports.naming import SOURCE_FILE

_DEFINITION = re.compile(
    r"""\b(?:def|func|fn|fun|function|void|Task)\s+(?P<name>\w+)"""
    r"""|\b(?:it|test|specify|scenario)[.\w]{0,40}[\s(]{1,80}(?P<quote>['"`])"""
    r"""(?P<title>(?>(?:\\.|(?!(?P=quote)).){1,500}))(?P=quote)"""
)
_CLOSERS = (")", "}", "]", "{", "end")
_LONGEST_TEST = 5000


def find_edits(git: Git, changed: Sequence[Entry], tests: Iterable[Result]) -> dict[str, Edit]:
    """Those of `tests` that sit in one of the `changed` test files."""
    files = [_File(git, entry) for entry in changed if entry.status != "D"]
    by_ending: dict[str, _File] = {}
    for file in files:
        parts = canonical(file.path).split(".")
        by_ending.update({".".join(parts[at:]): file for at in range(len(parts))})
    by_path = {file.path: file for file in files}
    sources = [file for file in files if SOURCE_FILE.search(file.path)]

    edits = {}
    for test in tests:
        titles = list(_titles(test))
        home = by_path.get(test.place.replace("\\", "/"))
        if home is None and SOURCE_FILE.search(test.place):
            # The runner's root may be a folder of the repository.
            home = by_ending.get(canonical(test.place))
        elif home is None:
            classes = sorted(enclosing(test.place.partition("$")[0]), key=len, reverse=True)
            home = next((by_ending[name] for name in classes if name in by_ending), None)
            home = home or next((file for file in sources if file.defines(titles)), None)
        if home:
            edits[test.id] = Edit(home.path, home.edits(titles))
    return edits


def _titles(test: Result) -> Iterator[str]:
    """What the test may be called in its file, the likeliest first."""
    name = test.id.partition("[")[0].rpartition("::")[2]
    yield test.id.rpartition("::")[2]
    yield re.split(r"[/(]", name)[0]
    # JavaScript runners put the titles of the enclosing groups in front.
    words = test.id.rpartition("::")[2].split(" ")
    yield from (" ".join(words[at:]) for at in range(1, len(words)))


class _File:
    def __init__(self, git: Git, entry: Entry) -> None:
        self._git, self._entry, self.path = git, entry, entry.path

    def defines(self, titles: Sequence[str]) -> bool:
        return any(title in self._new for title in titles)

    def edits(self, titles: Sequence[str]) -> bool:
        title = next((title for title in titles if title in self._new), None)
        return title is None or self._new[title] != self._old.get(title)

    @cached_property
    def _old(self) -> dict[str, list[str]]:
        return _definitions(self._git.text_of(self._entry.old_blob))

    @cached_property
    def _new(self) -> dict[str, list[str]]:
        return _definitions(self._git.text_of(self._entry.new_blob))


def _definitions(text: str) -> dict[str, list[str]]:
    """The lines of each test by its name, going by indentation, which serves every language."""
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    found: dict[str, list[str]] = {}
    for number, line in enumerate(lines):
        if match := _DEFINITION.search(line[:1000]):
            own = found.setdefault(match["name"] or re.sub(r"\\(.)", r"\1", match["title"]), [])
            own.append(line)
            for inner in lines[number + 1 : number + _LONGEST_TEST]:
                if _indent(inner) <= _indent(line) and not inner.lstrip().startswith(_CLOSERS):
                    break
                own.append(inner)
    return found


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
