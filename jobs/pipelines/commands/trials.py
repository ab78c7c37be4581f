"""Runs the verifier on clean checkouts of the four trees."""

import sys
from functools import cached_property
from pathlib import Path

from ....config.pipeline_file import CommandPipeline
from ..checkouts.git import Entry, Git
from ..checkouts.mirror import Mirror
from ..checkouts.workspace import Workspace
from ..evidence import FAILURES, Findings, Result, Role, Tree, Trial, merge
from ..judge.standing import DESCRIPTIONS, Standing
from ..judge.wording import listing, short
from ..reports.errors import BadReport
from ..reports.reader import read_report
from ..runner import Order
from .edits import find_edits
from .file_roles import Layout
from .launcher import Launcher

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
        self._spec, self._workspace, self._mirror = spec, workspace, mirror
        self._launcher, self._order = launcher, order

    def of_work(self, base: str, head: str) -> Findings:
        """Head, and those of recheck and control that the proof reads and that differ from it."""
        git = self._mirror.git
        layout = Layout(git, self._spec)
        tests: list[Entry] = []
        source: list[Entry] = []
        for entry in git.differences(base, head):
            (tests if layout.is_test(entry) else source).append(entry)

        same = {}
        if not tests:
            same = {Tree.RECHECK: Tree.HEAD, Tree.CONTROL: Tree.BASELINE}
        elif not source:
            same = {Tree.RECHECK: Tree.BASELINE, Tree.CONTROL: Tree.HEAD}
        trials = {Tree.HEAD: self.of_tree(Tree.HEAD, head)}
        for tree, entries in ((Tree.RECHECK, source), (Tree.CONTROL, tests)):
            spoilt = any(each[-1].problem for each in trials.values())
            if tree in self._order.proof.trees and tree not in same and not spoilt:
                commit = git.commit(git.overlay(base, entries), base, "Verify")
                trials[tree] = self.of_tree(tree, commit)

        edits = {}
        if Tree.CONTROL in trials:
            passed = Standing(trials[Tree.CONTROL]).passed
            on_head = trials[Tree.HEAD][0].results
            edits = find_edits(git, tests, (test for test in on_head if test.id not in passed))
        return Findings(
            exit_status=0,
            base_commit=base,
            commit=head,
            trials=tuple(trial for each in trials.values() for trial in each),
            same_trees=same,
            edits=edits,
        )

    def of_tree(self, tree: Tree, commit: str) -> list[Trial]:
        """One trial for each repeat, or fewer if the last has a problem."""
        self._launcher.output.note(f"{DESCRIPTIONS[tree]}, {short(commit)}")
        with self._workspace.scratch(self._order.assignment.todo.id) as scratch:
            checkout = self._mirror.check_out(scratch / "checkout", commit)
            if problem := self._launcher.set_up(checkout.folder):
                return [Trial(tree, commit=commit, problem=problem)]
            trials: list[Trial] = []
            while len(trials) < self._spec.repeat and not (trials and trials[-1].problem):
                trials.append(self._trial(tree, commit, checkout))
            return trials

    def _trial(self, tree: Tree, commit: str, checkout: Git) -> Trial:
        before = _altered(checkout, commit) if tree is Tree.HEAD else {}
        with self._workspace.scratch(self._order.assignment.todo.id) as scratch:
            report = scratch / "report.xml"
            ending = self._launcher.run(
                Role.VERIFIER,
                self._spec.verifier,
                checkout.folder,
                report=report,
                imports=checkout.folder / "src" if self._has_src_layout else None,
            )
            if ending.problem:
                problem = self._launcher.with_last_words(ending.problem)
                return Trial(tree, ending.status, commit=commit, problem=problem)
            try:
                results = read_report(
                    report, root=checkout.folder, limit=self._workspace.report_limit
                )
            except BadReport as error:
                problem = f"exited {ending.status}, and its report {error}{self._hint(report)}"
                problem = self._launcher.with_last_words(problem)
                return Trial(tree, ending.status, commit=commit, problem=problem)
        after = _altered(checkout, commit) if tree is Tree.HEAD else {}
        changed = sorted(path for path in before | after if before.get(path) != after.get(path))
        altered = f"changed the work after it was recorded: {listing(changed)}" if changed else None
        return Trial(tree, ending.status, _without_bulk(merge(results)), commit, altered)

    @cached_property
    def _has_src_layout(self) -> bool:
        """Python would find such a project where it is installed, and test that on every tree.

        The base decides, so that no worker can turn this off.
        """
        listed = self._mirror.git.answer("ls-tree", "--name-only", f"{self._order.base_commit}:src")
        modules = {name.removesuffix(".py") for name in (listed or "").splitlines()}
        return bool(modules) and modules.isdisjoint({"__init__", *sys.stdlib_module_names})

    def _hint(self, report: Path) -> str:
        if report.exists() or any("{report}" in word for word in self._spec.verifier):
            return ""
        return " (its command has no {report}, the path to write to)"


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
