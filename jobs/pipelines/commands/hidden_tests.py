"""Runs a todo's hidden tests. Only their names and outcomes leave the checkouts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from ..evidence import Outcome, Purpose, Result, Tree, Trial, merge
from ..judge.standing import Standing
from ..judge.successors import family
from . import rewrites
from .bench import Bench, Site
from .edits import Homes, has_tests
from .probing import confirm


class HiddenTests:
    """They go in after `setup`, which has the network, and never into a git object."""

    def __init__(
        self, site: Site, bench: Callable[[Tree], Bench], trees: Mapping[Tree, Standing]
    ) -> None:
        self._site, self._bench, self._trees = site, bench, trees
        self._texts = site.order.hidden_tests
        self._homes = Homes(self._texts, self._texts.__getitem__)

    def trials(self) -> Iterator[Trial]:
        head = self._bench(Tree.HEAD)
        whole = self._run(head)
        visible = self._trees[Tree.HEAD]
        # A hidden file of data adds rows to an old test, or changes what the old tests expect.
        own = [t for t in whole.results if self._homes.of(t) or t.id not in visible.results]
        own = own or [test for test in whole.results if test.id in visible.passed]
        ids = {test.id for test in own}
        silent = tuple(
            path
            for path, text in self._texts.items()
            if self._site.layout.is_named_as_test(path)
            and has_tests(text)
            and not any(self._homes.of(test) == path for test in own)
        )
        yield replace(self._reduced(whole, ids), subjects=silent)
        if silent or not ids or not ids <= Standing([whole]).passed:
            return
        for trial in confirm(head, own, whole.results)[0]:
            yield self._reduced(trial, ids)
        # The worker's helpers and hooks must not be what makes them pass.
        if (recheck := self._bench(Tree.RECHECK)) is not head:
            trial = replace(self._reduced(self._run(recheck), ids), tree=Tree.RECHECK)
            # Old tests that may break can keep their whole package from compiling.
            if not (
                self._site.order.proof.may_break and all(t.load_failure for t in trial.results)
            ):
                yield trial
                if trial.problem or any(t.outcome is not Outcome.PASSED for t in trial.results):
                    return
        yield self._reduced(self._run(self._bench(Tree.BASELINE)), ids)

    def _run(self, bench: Bench) -> Trial:
        bench.hide(self._texts, rewrites.making_room(bench, self._texts))
        return bench.run("with the hidden tests, whose output is not kept")

    def _reduced(self, trial: Trial, ids: set[str]) -> Trial:
        """Details quote the tests, and parameters often hold what is expected."""
        results = merge(
            Result(family(test).removesuffix("/"), test.outcome, "", test.place, test.load_failure)
            for test in trial.results
            if test.id in ids or self._homes.of(test)
        )
        return replace(trial, purpose=Purpose.HIDDEN, results=results)
