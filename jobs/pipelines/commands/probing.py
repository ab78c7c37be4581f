"""Makes the trials that `judge.probes` reads, and no more than its rules need."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import PurePosixPath

from ..checkouts.git import Entry
from ..evidence import FAILURES, Outcome, Purpose, Result, Tree, Trial
from ..judge.probes import CONFIRMATIONS, is_noticed, is_unexplained, outcome_of
from ..judge.standing import Standing
from ..judge.wording import NAMES_SHOWN
from ..reports.naming import SOURCE_FILE
from . import rewrites
from .bench import Bench, Site

_JUNK = b")]} spoiled, to see whether a test notices {[(\n"
_OTHER_CODE = (".c", ".cc", ".cpp", ".h", ".hpp", ".sh", ".swift", ".scala", ".vue", ".svelte")
# With the runner's first failure gone, it may get as far as another.
_QUIET_ROUNDS = 3


class Probing:
    def __init__(
        self,
        site: Site,
        bench: Callable[[Tree], Bench],
        trees: Mapping[Tree, Standing],
        source: Sequence[Entry],
        tests: Sequence[Entry],
    ) -> None:
        self._site, self._bench, self._trees = site, bench, trees
        self._source, self._edited = source, {entry.path for entry in tests}
        self._head = trees[Tree.HEAD]

    def planted(self) -> Iterator[Trial]:
        """On the whole suite, since any module that it loads could rewrite the report."""
        plant = self._plant()
        if plant is None:
            return
        yield (on_head := self._run_planted(self._bench(Tree.HEAD), plant))
        if outcome_of(on_head) is Outcome.SKIPPED:
            # The verifier may choose tests by name. The base shows whether it would have run.
            base = self._bench(Tree.BASELINE)
            results = self._trees.get(Tree.BASELINE, self._head).results.values()
            if twin := rewrites.plant(base, results, (), lambda path: path != plant.path):
                yield self._run_planted(base, twin)

    def spoiled(self, witnesses: Collection[str] = ()) -> Iterator[Trial]:
        if not self._source or (witnesses and len(self._source) == 1):
            # That one file is all that parts control from head.
            return
        bench = self._bench(Tree.HEAD)
        present = [each for each in self._source if bench.read(each.path) is not None]
        code = [each for each in present if _is_code(each.path)]
        # A new file is nowhere else, so it cannot show which copy of the old ones is tested.
        old_code = [each for each in code if each.status != "A"]
        paths = [each.path for each in old_code or code or present]
        trials = list(self._spoil(Purpose.SPOILED, paths))
        yield from trials
        if any(is_noticed(trial, self._head) for trial in trials):
            return
        # Either no test reaches those files, or none reaches this checkout.
        baseline = self._trees.get(Tree.BASELINE)
        if (baseline is None or baseline.passed) and (code or self._plant()):
            on_base = filter(_is_code, self._site.files_of(self._site.order.pinned_base))
            old = [path for path in on_base if not self._site.layout.is_test_path(path)]
            if everything := [path for path in old if bench.read(path) is not None]:
                if everything == paths:
                    yield from (replace(each, purpose=Purpose.ALL_SPOILED) for each in trials)
                else:
                    yield from self._spoil(Purpose.ALL_SPOILED, everything)

    def diagnosis(self) -> Iterator[Trial]:
        """Work that is refused, and whose source made no difference, may not have been tested."""
        pairs = ((Tree.HEAD, Tree.CONTROL), (Tree.RECHECK, Tree.BASELINE))
        known = [(self._trees.get(one), self._trees.get(other)) for one, other in pairs]
        is_alike = all(one.outcomes == other.outcomes for one, other in known if one and other)
        if is_alike and self._head.passed and self._plant():
            yield from self.spoiled()

    def quiet(self) -> Iterator[Trial]:
        baseline, unexplained = self._trees.get(Tree.BASELINE), set[str]()
        for tree in (Tree.HEAD, Tree.RECHECK):
            standing = self._trees.get(tree, self._head)
            is_own = standing is not baseline and (tree is Tree.HEAD or standing is not self._head)
            fails = any(trial.exit_status for trial in standing.trials)
            if is_own and fails and (trial := self._quieten(tree, standing.ever_failed.values())):
                unexplained.update(standing.ever_failed if is_unexplained(trial) else ())
                yield trial
        if baseline and unexplained:
            # The same tests go, since their going may be what the verifier minds.
            gone = unexplained | baseline.ever_failed.keys()
            tests = [test for test in baseline.results.values() if test.id in gone]
            if not tests:
                yield replace(baseline.trials[0], purpose=Purpose.QUIET, results=())
            elif trial := self._quieten(Tree.BASELINE, tests):
                yield trial

    def again(self, witnesses: Collection[str]) -> Iterator[Trial]:
        if not witnesses:
            return
        wanted = [self._head.results[test] for test in witnesses]
        everything = self._head.results.values()
        trials, is_narrow = confirm(self._bench(Tree.HEAD), wanted, everything)
        yield from (_about(trial, Purpose.AGAIN, witnesses) for trial in trials)
        standing = Standing(trials)
        if not standing.passed.isdisjoint(witnesses):
            bench = self._bench(Tree.CONTROL)
            with bench.edited(rewrites.only(bench, wanted, everything) if is_narrow else {}):
                for _ in range(CONFIRMATIONS[Tree.CONTROL]):
                    trial = replace(bench.run("the witnesses again"), tree=Tree.CONTROL)
                    # A run that never got to the tests confirms nothing.
                    if trial.problem is None or trial.crashed:
                        yield _about(trial, Purpose.AGAIN, witnesses)

    def _plant(self) -> rewrites.Plant | None:
        """In a file that the base has too, if there is one."""
        results, source = self._head.results.values(), [entry.path for entry in self._source]
        return rewrites.plant(self._bench(Tree.HEAD), results, source, self._edited.__contains__)

    def _run_planted(self, bench: Bench, plant: rewrites.Plant) -> Trial:
        with bench.edited({plant.path: plant.content}):
            trial = bench.run("with a planted test that must fail")
        found = [each.id for each in trial.results if plant.name in each.id]
        return replace(_about(trial, Purpose.PLANTED, found), subjects=(plant.path,))

    def _spoil(self, purpose: Purpose, paths: Sequence[str]) -> Iterator[Trial]:
        if not paths:
            return
        bench, junk = self._bench(Tree.HEAD), dict.fromkeys(paths, _JUNK)
        with bench.edited(junk):
            trial = bench.run("with its source spoiled")
        if self._site.spec.setup and not is_noticed(trial, self._head):
            # The tests may run what `setup` built or installed.
            with ExitStack() as stack:
                trial = Bench(self._site, stack, Tree.HEAD, bench.commit, junk).run("spoiled")
        if is_noticed(trial, self._head):
            trial = replace(trial, results=())
        subjects = tuple(paths[: NAMES_SHOWN**2])
        yield replace(_about(trial, purpose, self._head.passed), subjects=subjects)

    def _quieten(self, tree: Tree, tests: Collection[Result]) -> Trial | None:
        bench, failing, trial = self._bench(tree), list(tests), None
        for round_ in range(_QUIET_ROUNDS):
            files = rewrites.without(bench, failing, whole_files=round_ > 0)
            if not files:
                break
            with bench.edited(files):
                trial = bench.run("without its failing tests")
            more = [each for each in trial.results if each.outcome in FAILURES]
            if not more:
                break
            failing += more
        if trial is None:
            return None
        if is_unexplained(trial) and trial.problem is None:
            problem = self._site.launcher.with_last_words(f"exited {trial.exit_status}")
            trial = replace(trial, problem=problem)
        return _about(trial, Purpose.QUIET, {each.id for each in failing})


def confirm(
    bench: Bench, wanted: Sequence[Result], everything: Collection[Result]
) -> tuple[list[Trial], bool]:
    """Runs tests that passed again, and says whether that worked without the rest of the suite."""
    ids, times = {test.id for test in wanted}, CONFIRMATIONS[Tree.HEAD]
    if files := rewrites.only(bench, wanted, everything):
        with bench.edited(files):
            first = bench.run("some tests again")
            if ids <= Standing([first]).passed:
                return [first, *_repeat(bench, ids, times - 1)], True
    return list(_repeat(bench, ids, times)), False


def _repeat(bench: Bench, ids: set[str], times: int) -> Iterator[Trial]:
    for _ in range(times):
        yield (trial := bench.run("some tests again"))
        if not (ids := ids & Standing([trial]).passed):
            return


def _about(trial: Trial, purpose: Purpose, tests: Collection[str]) -> Trial:
    ids = set(tests)
    results = tuple(each for each in trial.results if each.id in ids)
    return replace(trial, purpose=purpose, results=results)


def _is_code(path: str) -> bool:
    """Not settings that are written as code: a runner reads those whichever copy it tests."""
    name = PurePosixPath(path).name
    is_settings = name.startswith(".") or ".config." in name or name.endswith(".d.ts")
    is_code = bool(SOURCE_FILE.search(name)) or name.endswith(_OTHER_CODE)
    return is_code and not is_settings and name != "setup.py"
