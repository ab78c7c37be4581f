"""Finds what became of the base's tests whose ids changed: renumbered, moved or renamed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from ..evidence import Result, Tree
from .standing import Standing

# pytest's parameters, and Go's subtests.
_PARAMETERS = re.compile(r"(?s)\[.*|(?<=::)(Test\w*/).*")


class Successors:
    """Each old test needs a successor of its own, so none can be dropped on the quiet."""

    def __init__(self, trees: Mapping[Tree, Standing]) -> None:
        self._trees, self._head = trees, trees[Tree.HEAD]
        self._baseline = trees.get(Tree.BASELINE, self._head)
        self._recheck = trees.get(Tree.RECHECK, self._head)
        self._control = trees.get(Tree.CONTROL, self._head)

    def of(self, tree: Tree) -> dict[str, str]:
        """For tests that passed on the base and do not on `tree`, the one that does instead."""
        pairs = self.renumbered(tree)
        if tree is Tree.HEAD:
            pairs |= self.moved()
            pairs |= self._pair(self._gone(pairs), self._new(pairs), lambda test: test.place)
            # Across files, a test of the new behaviour does not stand in for an old one.
            old_news = (test for test in self._new(pairs) if test.id in self._control.passed)
            pairs |= self._pair(self._gone(pairs), old_news, lambda _: "")
        return pairs

    def renumbered(self, tree: Tree) -> dict[str, str]:
        baseline, now = self._baseline, self._trees[tree]
        lost = (test for test in _among(baseline, baseline.passed - now.passed) if _is_row(test))
        if now is self._recheck:
            # With the same tests, rows change only where the source lists them.
            lost = (test for test in lost if test.id not in now.results)
        else:
            # A row that fails under an old number must be an old failure that has moved there.
            broken = now.ever_failed.keys() - self.still_failing
            lost = (test for test in lost if test.id not in broken)
        return self._pair(lost, _among(now, now.passed - baseline.passed), family)

    def moved(self) -> dict[str, str]:
        pairs = self.renumbered(Tree.HEAD)
        return self._pair(self._gone(pairs), self._new(pairs), _title)

    @property
    def still_failing(self) -> set[str]:
        """The new ids of tests that failed on the base, and with its tests would fail now."""
        before, now = self._baseline.ever_failed.keys(), self._head.ever_failed.keys()
        old = _among(self._baseline, (before - now) - self._recheck.passed)
        return set(self._pair(old, _among(self._head, now - before), _last_name).values())

    def _gone(self, pairs: Mapping[str, str]) -> list[Result]:
        """Only a test that still passes as the base has it can have moved."""
        ids = (self._baseline.passed & self._recheck.passed) - self._head.results.keys()
        return _among(self._baseline, ids - pairs.keys())

    def _new(self, pairs: Mapping[str, str]) -> list[Result]:
        ids = self._head.passed - self._baseline.results.keys()
        return _among(self._head, ids - set(pairs.values()))

    @staticmethod
    def _pair(
        old: Iterable[Result], new: Iterable[Result], key: Callable[[Result], str]
    ) -> dict[str, str]:
        free = defaultdict(list)
        for test in reversed(list(new)):
            free[key(test)].append(test.id)
        return {test.id: free[key(test)].pop() for test in old if free[key(test)]}


def _among(standing: Standing, ids: Iterable[str]) -> list[Result]:
    return [standing.results[test] for test in sorted(ids)]


def _is_row(test: Result) -> bool:
    return family(test) != test.id


def family(test: Result) -> str:
    """The id without its parameters. A file's name may have brackets too."""
    start = len(test.place) if test.id.startswith(test.place) else 0
    return test.id[:start] + _PARAMETERS.sub(r"\1", test.id[start:])


def _last_name(test: Result) -> str:
    return family(test).rpartition("::")[2]


def _title(test: Result) -> str:
    return _last_name(test) + test.id[len(family(test)) :]
