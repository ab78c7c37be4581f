"""How the tests stand on one tree, over all of its repeats."""

from collections.abc import Sequence

from ..evidence import FAILURES, Outcome, Result, Tree, Trial, merge
from .id_matching import canonical, enclosing

DESCRIPTIONS = {
    Tree.BASELINE: "baseline (the base)",
    Tree.CONTROL: "control (the base's source with the worker's tests)",
    Tree.RECHECK: "recheck (the worker's source with the base's tests)",
    Tree.HEAD: "head (the worker's commit)",
}


class Standing:
    """A result decides something only if every repeat gave it."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = trials
        worst = merge(result for trial in trials for result in trial.results)
        self.results = {result.id: result for result in worst}
        self.ever_failed = {result.id: result for result in worst if result.outcome in FAILURES}
        self.passed = {result.id for result in worst if result.outcome is Outcome.PASSED}
        self.failed = set(self.ever_failed)
        if len(trials) > 1:
            for trial in trials:
                self.passed &= {result.id for result in trial.results}
                self.failed &= {each.id for each in trial.results if each.outcome in FAILURES}
        # Nothing loaded at all.
        self.crashed = all(trial.crashed for trial in trials)
        self._unloaded = {
            canonical(self.results[test].place)
            for test in self.failed
            if self.results[test].load_failure
        }

    @property
    def commit(self) -> str | None:
        return self.trials[0].commit

    def could_not_load(self, test: Result, file: str = "") -> bool:
        """Whether `test`, known from another tree, sits in a file that fails to load on this."""
        return bool(self.unloaded_around(test, file))

    def unloaded_around(self, test: Result, file: str = "") -> set[str]:
        """The files or packages that keep `test` from running here. The whole tree is ""."""
        if self.crashed:
            return {""}
        if not self._unloaded or test.id in self.results:
            return set()
        return self._unloaded & (enclosing(test.place) | enclosing(file))

    @property
    def outcomes(self) -> dict[str, Outcome]:
        return {test: result.outcome for test, result in self.results.items()}

    def fate(self, test: Result) -> str:
        """The test's id, and in a few words why it does not count as passed here."""
        result = self.results.get(test.id)
        if result is None:
            why = "its file fails to load" if self.could_not_load(test) else "missing"
        elif result.load_failure:
            why = "fails to load"
        elif result.outcome is Outcome.SKIPPED:
            why = "skipped"
        elif test.id not in self.failed:
            why = "not the same on every repeat"
        else:
            why = result.detail.partition("\n")[0][:160] or "failed"
        return f"{test.id} ({why})"
