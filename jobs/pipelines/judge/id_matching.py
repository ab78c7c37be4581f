"""Finds the tests that a person means by an id or a glob, however their runner spells ids."""

import difflib
import fnmatch
import heapq
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache

from ..evidence import Result

_EXTENSION = re.compile(r"\.(?:py|[cm]?[jt]sx?|rb|php|java|kt|cs)(?=::|$)")
_SEPARATOR = re.compile(r"::|[/\\#]| [>\u203a] ")


def canonical(test: str) -> str:
    """One spelling for `tests/test_a.py::test_b[x/y]` and `tests.test_a.test_b[x/y]`."""
    path, bracket, parameters = test.strip().partition("[")
    return _SEPARATOR.sub(".", _EXTENSION.sub("", path)).strip(".") + bracket + parameters


@lru_cache(maxsize=4096)
def enclosing(place: str) -> frozenset[str]:
    """A place and all that contain it: `a.b.c`, `a.b` and `a`."""
    parts = canonical(place).split(".")
    return frozenset(".".join(parts[:length]) for length in range(1, len(parts) + 1))


class Catalogue:
    """The tests of a run, by every name that they go by."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = results

    def select(self, pattern: str) -> list[str]:
        """The ids that `pattern` names: a test, or its parameters, class, file or folder."""
        if pattern in self._places:
            return [pattern]
        wanted = canonical(pattern)
        literal = max(re.split(r"[*?]", wanted), key=len)
        # Brackets hold a test's parameters here, never a set of characters.
        glob = wanted.replace("[", "[[]")
        globs = [glob, f"{glob}.*", f"{glob}[[]*", f"*.{glob}", f"*.{glob}[[]*"]
        if "." in wanted or "." in pattern:
            # A path may be given from another folder than the runner's root.
            globs.append(f"*.{glob}.*")
        matches = re.compile("|".join(map(fnmatch.translate, globs))).match
        found = (test for name, test in self._names if literal in name and matches(name))
        return list(dict.fromkeys(found))

    def nearest(self, pattern: str) -> str | None:
        wanted = canonical(pattern)[-200:]
        # Comparing closely is slow, so a rough count of shared fragments picks the candidates.
        fragments = {wanted[at : at + 3] for at in range(max(len(wanted) - 40, 0), len(wanted), 2)}
        rough = heapq.nlargest(
            200, self._names, key=lambda entry: sum(map(entry[0].__contains__, fragments))
        )
        tests = dict(rough)
        close = difflib.get_close_matches(wanted, tests, n=1, cutoff=0)
        return tests[close[0]] if close else None

    @cached_property
    def _places(self) -> dict[str, str]:
        return {result.id: result.place for result in self._results if not result.load_failure}

    @cached_property
    def _names(self) -> list[tuple[str, str]]:
        names = []
        for test, place in self._places.items():
            names.append((canonical(test), test))
            if place and not test.startswith(place):
                title = test.rpartition("::")[2]
                names += [(canonical(f"{place}::{name}"), test) for name in (test, title)]
            if " " in test or place.endswith(("js", "ts", "jsx", "tsx")):
                # Mocha and Jest print a test as its titles joined by spaces.
                titles = test.removeprefix(f"{place}::")
                spellings = {test.replace("::", " "), titles.replace("::", " ")}
                names += [(canonical(name), test) for name in spellings]
            if place and test.startswith(f"{place}::") and test.count("::") == 1:
                # jest-junit has the title as the class too.
                title = test.rpartition("::")[2]
                names.append((canonical(f"{title}::{title}"), test))
        return names
