"""Finds the tests which show that the worker's source changed something that is tested."""

from collections.abc import Collection, Mapping

from ..evidence import Edit, Outcome, Result, Tree
from .standing import Standing
from .wording import listing

_UNEDITED = "unedited, and it passed on the base"


class WitnessSearch:
    """A witness passes on head, and on control fails or sits in a file that fails to load."""

    def __init__(
        self,
        trees: Mapping[Tree, Standing],
        edits: Mapping[str, Edit],
        may_break: Collection[str],
        moved: Collection[str],
    ) -> None:
        self._baseline, self._control = trees[Tree.BASELINE], trees[Tree.CONTROL]
        self._recheck, self._head = trees[Tree.RECHECK], trees[Tree.HEAD]
        self._edits = edits
        self._may_break, self._moved = may_break, moved

    def run(self) -> tuple[list[str], str]:
        """The witnesses, and why there is none."""
        if self._control is self._head:
            return [], "the worker changed only tests, so they pass with or without its work"
        if self._control_is_wrecked():
            return [], (
                "the worker's test files break every test on the base's source, even unedited "
                "ones, so failing there shows nothing"
            )
        witnesses: list[str] = []
        refused: dict[str, str] = {}
        for test in self._head.results.values():
            if test.id in self._head.passed and self._fails_on_control(test):
                if objection := self._objection(test.id):
                    refused[test.id] = objection
                else:
                    witnesses.append(test.id)
        why = "no test both fails without the worker's source and passes with it"
        if set(refused.values()) == {_UNEDITED} and self._control.failed.isdisjoint(refused):
            why += (
                ". Without it some tests fail to load, but the verifier ran no new or edited test "
                "among them; an import, a helper or a benchmark is not one"
            )
        named = [f"{test} ({objection})" for test, objection in refused.items()]
        return witnesses, f"{why}. These do not count: {listing(named)}" if named else why

    def _fails_on_control(self, test: Result) -> bool:
        return test.id in self._control.failed or bool(self._unloaded_around(test))

    def _unloaded_around(self, test: Result) -> set[str]:
        edit = self._edits.get(test.id)
        return self._control.unloaded_around(test, edit.file if edit else "")

    def _control_is_wrecked(self) -> bool:
        """Whether all of the base's tests fail on control, some for no change of their own."""
        baseline = self._baseline
        old = [
            test
            for test in baseline.results.values()
            if test.outcome is not Outcome.SKIPPED and test.id in self._head.results
        ]
        # A Go package, or a suite that Mocha loads, stands or falls with each of its files.
        edited = (test for test in self._head.results.values() if test.id in self._edits)
        wholes = {place for test in edited for place in self._unloaded_around(test)}
        return all(map(self._fails_on_control, old)) and any(
            test.id not in self._edits
            and wholes.isdisjoint(self._unloaded_around(test))
            and (test.id in baseline.passed or self._control.could_not_load(test))
            for test in old
        )

    def _objection(self, test: str) -> str | None:
        if test in self._moved and test not in self._control.failed:
            return "only moved, and it passed on the base"
        if test in self._baseline.passed:
            if test in self._may_break and test in self._control.failed:
                return None
            edit = self._edits.get(test)
            # One new import stops a whole file from loading, which says nothing of its old tests.
            if edit is None or not (edit.own_lines or test in self._control.failed):
                return _UNEDITED
        elif test in self._baseline.ever_failed:
            if test in self._recheck.ever_failed and test not in self._may_break:
                return "as the base has it, it still fails"
            if test not in self._baseline.failed and test not in self._edits:
                return "it passes on the base at times"
        elif self._control.crashed and test not in self._edits:
            return "its file is unedited"
        return None
