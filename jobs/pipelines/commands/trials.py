"""Runs the verifier on clean checkouts of the four trees, and then has the probes made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from ....config.pipeline_file import CommandPipeline
from ..checkouts.git import Entry, Git
from ..checkouts.mirror import Mirror
from ..checkouts.workspace import Workspace
from ..evidence import FAILURES, Edit, Findings, Result, Tree, Trial
from ..judge.judge import standings
from ..judge.probes import Probes
from ..judge.proofs import Examination
from ..judge.standing import Standing
from ..judge.wording import listing
from ..reports.naming import SOURCE_FILE
from ..runner import Order
from ..verdict import Notes
from .bench import Bench, Site
from .edits import find_edits
from .gates import run_gates
from .hidden_tests import HiddenTests
from .launcher import Launcher
from .probing import Probing

_DETAILS_KEPT = 1000


class Trials:
    def __init__(
        self,
        spec: CommandPipeline,
        workspace: Workspace,
        mirror: Mirror,
        launcher: Launcher,
        order: Order,
    ) -> None:
        self._site = Site(spec, workspace, mirror, launcher, order)

    def of_work(self, base: str, head: str) -> Findings:
        """Head, and those of recheck and control that the proof reads and that differ from it."""
        site = replace(self._site, order=replace(self._site.order, base_commit=base))
        with ExitStack() as stack:
            found, has_passed = _Work(site, stack, base, head).examine()
        gates = run_gates(site, base, head) if has_passed else ()
        return replace(found, probes=(*found.probes, *gates))

    def of_tree(self, tree: Tree, commit: str) -> list[Trial]:
        with ExitStack() as stack:
            return _repeats(Bench(self._site, stack, tree, commit), self._site.spec.repeat)


class _Work:
    """Each tree is checked out and set up once, when it is first needed."""

    def __init__(self, site: Site, stack: ExitStack, base: str, head: str) -> None:
        self._site, self._stack, self._base = site, stack, base
        self._git, proof, redact = site.mirror.git, site.order.proof, site.launcher.redactor
        # The tests' ids are redacted, so the names that must match them are too.
        self._proof = replace(
            proof,
            must_pass=list(map(redact, proof.must_pass)),
            may_break=list(map(redact, proof.may_break)),
        )
        self._tests: list[Entry] = []
        self._source: list[Entry] = []
        for entry in self._git.differences(base, head):
            (self._tests if site.layout.is_test(entry) else self._source).append(entry)
        self._same: dict[Tree, Tree] = {}
        if not self._tests:
            self._same = {Tree.RECHECK: Tree.HEAD, Tree.CONTROL: Tree.BASELINE}
        elif not self._source:
            self._same = {Tree.RECHECK: Tree.BASELINE, Tree.CONTROL: Tree.HEAD}
        self._commits = {Tree.BASELINE: base, Tree.HEAD: head}
        self._overlays = {Tree.RECHECK: self._source, Tree.CONTROL: self._tests}
        self._benches: dict[Tree, Bench] = {}

    def examine(self) -> tuple[Findings, bool]:
        """What was found, and whether the judge will have no objection to it."""
        found, notes = self._reports(), Notes()
        if any(trial.problem for trial in found.trials if trial.tree is Tree.HEAD):
            return found, False
        trees = standings(self._baseline(), found, self._proof, notes)
        if trees is None:
            return found, False
        Examination(self._proof, trees, found.edits, notes).run()
        found = replace(found, is_probed=not notes.reasons)
        return replace(found, probes=tuple(self._probes(trees, notes))), not notes.reasons

    def _reports(self) -> Findings:
        trials = {Tree.HEAD: self._trials(Tree.HEAD)}
        for tree in self._overlays:
            spoilt = trials[Tree.HEAD][-1].problem or any(map(_is_spoilt, trials.values()))
            if tree in self._proof.trees and tree not in self._same and not spoilt:
                trials[tree] = self._trials(tree)
        if Tree.CONTROL in trials and not Standing(trials[Tree.CONTROL]).passed:
            self._control_without_helpers(trials)
        control = trials.get(Tree.CONTROL)
        return Findings(
            exit_status=0,
            base_commit=self._base,
            commit=self._commits[Tree.HEAD],
            trials=tuple(trial for each in trials.values() for trial in each),
            same_trees=self._same,
            edits=self._edits(trials[Tree.HEAD][0], Standing(control)) if control else {},
        )

    def _edits(self, head: Trial, control: Standing) -> dict[str, Edit]:
        others = (test for test in head.results if test.id not in control.passed)
        edits = find_edits(self._git, self._tests, others)
        # To change a table of cases or a snapshot is to edit the test that reads it.
        role = self._site.layout.role
        data = (e for e in self._tests if not SOURCE_FILE.search(e.path))
        if path := next((each.path for each in data if role(each) == "test support"), None):
            return dict.fromkeys(control.failed, Edit(path, own_lines=False)) | edits
        return edits

    def _control_without_helpers(self, trials: dict[Tree, list[Trial]]) -> None:
        """A `conftest.py` that imports the new code stops every test, and so speaks of none."""
        role = self._site.layout.role
        kept = [e for e in self._tests if role(e) == "test" or not SOURCE_FILE.search(e.path)]
        if len(kept) == len(self._tests):
            return
        del self._benches[Tree.CONTROL], self._commits[Tree.CONTROL], trials[Tree.CONTROL]
        self._overlays[Tree.CONTROL] = kept
        if kept:
            trials[Tree.CONTROL] = self._trials(Tree.CONTROL)
        else:
            self._same[Tree.CONTROL] = Tree.BASELINE

    def _probes(self, trees: Mapping[Tree, Standing], notes: Notes) -> list[Trial]:
        probing = Probing(self._site, self._bench, trees, self._source, self._tests)
        if notes.reasons:
            return list(probing.diagnosis())
        probes: list[Trial] = []
        rules = Probes(self._proof, trees, probes, notes)
        stages: list[tuple[Callable[[], Iterable[Trial]], Callable[[], None]]] = [
            (probing.planted, rules.planted),
            (lambda: probing.spoiled(notes.witnesses), rules.spoiled),
            (probing.quiet, rules.quiet),
            (lambda: probing.again(notes.witnesses), rules.again),
            (lambda: self._hidden(trees), rules.hidden),
        ]
        for make, weigh in stages:
            if not notes.reasons:
                probes += make()
                weigh()
        return probes

    def _hidden(self, trees: Mapping[Tree, Standing]) -> Iterable[Trial]:
        if not self._site.order.hidden_tests:
            return ()
        return HiddenTests(self._site, self._bench, trees).trials()

    def _baseline(self) -> Sequence[Trial]:
        """The baseline step's trials. A caller that has none pays for another run."""
        given = [trial for trial in self._site.order.baseline if trial.commit == self._base]
        if given or Tree.BASELINE not in self._proof.trees:
            return given
        return self._trials(Tree.BASELINE)

    def _trials(self, tree: Tree) -> list[Trial]:
        return _repeats(self._bench(tree), self._site.spec.repeat)

    def _bench(self, tree: Tree) -> Bench:
        tree = self._same.get(tree, tree)
        if tree not in self._commits:
            files = self._git.overlay(self._base, self._overlays[tree])
            self._commits[tree] = self._git.commit(files, self._base, "Verify")
        if tree not in self._benches:
            self._benches[tree] = Bench(self._site, self._stack, tree, self._commits[tree])
        return self._benches[tree]


def _is_spoilt(trials: Sequence[Trial]) -> bool:
    return any(trial.problem and not trial.crashed for trial in trials)


def _repeats(bench: Bench, repeat: int) -> list[Trial]:
    """One trial for each repeat, or fewer if the last has a problem."""
    trials: list[Trial] = []
    is_watched = bench.tree is Tree.HEAD and not bench.problem
    while len(trials) < repeat and not _is_spoilt(trials):
        before = _altered(bench.git, bench.commit) if is_watched else {}
        trial = bench.run()
        after = _altered(bench.git, bench.commit) if is_watched else {}
        changed = sorted(path for path in before | after if before.get(path) != after.get(path))
        altered = f"changed the work after it was recorded: {listing(changed)}" if changed else None
        results = _without_bulk(trial.results)
        trials.append(replace(trial, results=results, problem=trial.problem or altered))
    return trials


def _without_bulk(results: tuple[Result, ...]) -> tuple[Result, ...]:
    """Every outcome, but the details of only so many, failures first."""
    detailed = [result for result in results if result.detail]
    detailed.sort(key=lambda result: result.outcome not in FAILURES)
    dropped = {result.id for result in detailed[_DETAILS_KEPT:]}
    return tuple(each._replace(detail="") if each.id in dropped else each for each in results)


def _altered(checkout: Git, commit: str) -> dict[str, int]:
    """The commit's files that differ on disk, each with when it was last written."""
    names = checkout(
        "diff", "--name-only", "-z", "--no-renames", "--ignore-submodules", commit, "--"
    )
    paths = {name: checkout.folder / name for name in names.split("\0") if name}
    return {name: path.stat().st_mtime_ns if path.exists() else 0 for name, path in paths.items()}
