"""Works out which tests the worker edited. Reports name tests; only the files can tell this."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property

from ..checkouts.git import Entry, Git
from ..evidence import Edit, Result
from ..judge.id_matching import canonical, enclosing
from ..reports.naming import SOURCE_FILE

_DEFINITION = re.compile(
    r"""\b(?:def|func|fn|fun|function|void|Task)\s+(?P<name>\w+)"""
    r"""|\b(?:it|test|specify|scenario)[.\w]{0,40}[\s(]{1,80}(?P<quote>['"`])"""
    r"""(?P<title>(?>(?:\\.|(?!(?P=quote)).){1,500}))(?P=quote)"""
)
_ANY_TEST = re.compile(r"\bdef test|\bfunc Test|@Test\b|(?<![.\w])(?:it|test|describe)[.\w]*\(")
_CLOSERS = (")", "}", "]", "{", "end")
_LONGEST_TEST = 5000


class Homes:
    """Tells in which of some files a reported test is written."""

    def __init__(self, paths: Iterable[str], read: Callable[[str], str]) -> None:
        self.paths = dict.fromkeys(paths)
        self._by_ending: dict[str, str] = {}
        for path in self.paths:
            parts = canonical(path).split(".")
            self._by_ending.update({".".join(parts[at:]): path for at in range(len(parts))})
        self.definitions = cache(lambda path: _definitions(read(path)))

    def of(self, test: Result) -> str | None:
        if (place := test.place.replace("\\", "/")) in self.paths:
            return place
        if SOURCE_FILE.search(place):
            # The runner's root may be a folder of the repository.
            return self._by_ending.get(canonical(place))
        for name in sorted(enclosing(place.partition("$")[0]), key=len, reverse=True):
            if SOURCE_FILE.search(path := self._by_ending.get(name, "")) and path[-3:] != ".go":
                return path
        for title in titles(test):
            # Go names only the package, whose path ends in its folder unless it is the root.
            files = [
                path
                for path in self._by_title.get(title, ())
                if path[-3:] != ".go" or f"/{place}".endswith(f"/{path}".rpartition("/")[0])
            ]
            if files:
                return max(files, key=lambda path: path.count("/"))
        return None

    @cached_property
    def _by_title(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in filter(SOURCE_FILE.search, self.paths):
            for title in self.definitions(path):
                found.setdefault(title, []).append(path)
        return found


def has_tests(text: str) -> bool:
    return bool(_ANY_TEST.search(text))


def find_edits(git: Git, changed: Sequence[Entry], tests: Iterable[Result]) -> dict[str, Edit]:
    """Those of `tests` that sit in one of the `changed` test files."""
    entries = {entry.path: entry for entry in changed if entry.status != "D"}
    homes = Homes(entries, lambda path: git.text_of(entries[path].new_blob))
    before = cache(lambda path: _definitions(git.text_of(entries[path].old_blob)))
    edits = {}
    for test in tests:
        if home := homes.of(test):
            now = homes.definitions(home)
            title = next((title for title in titles(test) if title in now), None)
            edits[test.id] = Edit(home, title is None or now[title] != before(home).get(title))
    return edits


def titles(test: Result) -> Iterator[str]:
    """What the test may be called in its file, the likeliest first."""
    name = test.id.partition("[")[0].rpartition("::")[2]
    yield test.id.rpartition("::")[2]
    yield re.split(r"[/(]", name)[0]
    # JavaScript runners put the titles of the enclosing groups in front.
    words = test.id.rpartition("::")[2].split(" ")
    yield from (" ".join(words[at:]) for at in range(1, len(words)))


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
