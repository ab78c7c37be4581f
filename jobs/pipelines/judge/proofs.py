"""The three proofs: what the verifier's reports on the trees must show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from ....config.pipeline_file import ProofKind
from ..evidence import FAILURES, Edit, Outcome, Result, Tree, Trial
from ..verdict import Notes
from .id_matching import Catalogue
from .standing import DESCRIPTIONS, Standing
from .successors import Successors
from .witnesses import WitnessSearch
from .wording import NAMES_SHOWN, count, listing, sentence, short

_PYTEST_FOUND_NO_TESTS = 5
_NAMES_TO_GIVE = 100
_OTHER_TERMS = {
    Tree.BASELINE: ' If the work mends that, a person can rejudge it with the proof "checks".',
    Tree.RECHECK: (
        " If the cause is a coverage limit, or the like, which the new tests meet, a person can "
        'rejudge this commit with the proof "checks".'
    ),
}


@dataclass(frozen=True)
class Proof:
    """All that a pipeline and a todo demand of a run."""

    kind: ProofKind = ProofKind.CHECKS
    in_repository: bool = False
    needs_approval: bool = False
    must_pass: Sequence[str] = ()
    may_break: Sequence[str] = ()
    protect: Sequence[str] = ()
    repeat: int = 1
    # The paths of the todo's hidden tests.
    hidden_tests: Sequence[str] = ()
    gates: Sequence[str] = ()
    sandboxed: bool = True
    # The person who gave these terms, after the same commit had failed under others.
    rejudged_by: str | None = None

    @property
    def trees(self) -> tuple[Tree, ...]:
        """The trees whose results this proof reads."""
        if self.kind is ProofKind.FAIL_TO_PASS:
            return Tree.BASELINE, Tree.HEAD, Tree.RECHECK, Tree.CONTROL
        if self.kind is ProofKind.NO_REGRESSION or (self.in_repository and self.must_pass):
            return Tree.BASELINE, Tree.HEAD, Tree.RECHECK
        return (Tree.HEAD,)


class Examination:
    """Holds the trees' standings against a proof, and writes what it finds in `notes`."""

    def __init__(
        self, proof: Proof, trees: Mapping[Tree, Standing], edits: Mapping[str, Edit], notes: Notes
    ) -> None:
        """With hidden tests, a witness may be among those, so none is demanded here."""
        self._proof, self._trees, self._edits, self._notes = proof, trees, edits, notes
        self._head = trees[Tree.HEAD]
        # A tree that equals another shares its standing, and is spoken of once.
        self._distinct: dict[Tree, Standing] = {}
        for tree in proof.trees:
            if trees[tree] not in self._distinct.values():
                self._distinct[tree] = trees[tree]
        self._catalogue = Catalogue(
            chain.from_iterable(each.results.values() for each in self._distinct.values())
        )
        self._successors = Successors(trees)

    def run(self) -> None:
        self._exit_statuses()
        self._something_passed()
        self._must_pass()
        if self._proof.kind is ProofKind.CHECKS:
            self._nothing_fails()
            return
        may_break = set(self._select("may_break", self._proof.may_break))
        self._nothing_regresses(may_break)
        self._nothing_new_fails(may_break)
        if self._proof.kind is ProofKind.FAIL_TO_PASS:
            self._witnesses(may_break)
        elif not (
            self._trees[Tree.BASELINE].passed & self._head.passed or self._successors.of(Tree.HEAD)
        ):
            is_mended = self._head.passed and not self._trees[Tree.BASELINE].passed
            self._notes.reasons.append(
                "No test passes on both the base and the worker's commit."
                + (f" None passes on the base.{_OTHER_TERMS[Tree.BASELINE]}" if is_mended else "")
            )

    def _exit_statuses(self) -> None:
        for tree, standing in self._distinct.items():
            for trial in standing.trials:
                if not self._is_explained(tree, trial):
                    self._notes.reasons.append(
                        f"The verifier exited {trial.exit_status} on {DESCRIPTIONS[tree]}, "
                        f"which its report does not explain.{_OTHER_TERMS.get(tree, '')}"
                    )
                    break

    def _is_explained(self, tree: Tree, trial: Trial) -> bool:
        status = trial.exit_status
        # Control is meant to fail, and only what it reports can make a witness.
        if status == 0 or tree is Tree.CONTROL:
            return True
        if tree is Tree.RECHECK and trial.crashed:
            return bool(self._trees[Tree.BASELINE].passed)  # Each of those is then missed by name.
        if not trial.results:
            return status == _PYTEST_FOUND_NO_TESTS and tree in (Tree.BASELINE, Tree.RECHECK)
        failures = [result for result in trial.results if result.outcome in FAILURES]
        if not failures:
            return False
        # Failures that the base has too must not cover for a crash. The base shows how this
        # runner exits on failures; some exit with their number.
        baseline = self._trees.get(Tree.BASELINE)
        usual = baseline.trials[0].exit_status if baseline else 0
        return (
            tree is not Tree.HEAD
            or usual == 0
            or status in (1, usual, len(failures))
            or any(failure.load_failure for failure in failures)
        )

    def _something_passed(self) -> None:
        head = self._head
        skipped = [each.id for each in head.results.values() if each.outcome is Outcome.SKIPPED]
        if not head.results:
            self._notes.reasons.append("The verifier checked nothing: it reported no checks.")
        elif not head.passed:
            self._notes.reasons.append("No check passed, and a skipped check is not a passed one.")
        elif self._proof.in_repository:
            repeats = f", {self._proof.repeat} times" if self._proof.repeat > 1 else ""
            self._notes.checked.append(
                f"{len(head.passed):,} of {count(len(head.results), 'test')} passed "
                f"on {short(head.commit)}{repeats}."
            )
        else:
            passed = [_described(each) for each in head.results.values() if each.id in head.passed]
            self._notes.checked.append(f"{count(len(passed), 'check')} passed: {listing(passed)}.")
        if skipped:
            self._notes.not_checked.append(f"Skipped: {listing(skipped)}.")

    def _nothing_fails(self) -> None:
        self._object("Failed", self._head, self._head.ever_failed.values())

    def _must_pass(self) -> None:
        patterns = self._proof.must_pass
        if self._proof.hidden_tests:
            # The others must name hidden tests, which is seen to when those have run.
            patterns = [pattern for pattern in patterns if self._catalogue.select(pattern)]
        renumbered = self._successors.renumbered(Tree.HEAD).keys() - set(patterns)
        tests = [test for test in self._select("must_pass", patterns) if test not in renumbered]
        before = len(self._notes.reasons)
        self._object(
            "Named in must_pass, but not passing on the work",
            self._head,
            (self._known(test) for test in tests if test not in self._head.passed),
        )
        recheck = self._trees.get(Tree.RECHECK, self._head)
        if recheck is not self._head:
            in_base = self._trees[Tree.BASELINE].results.keys() | recheck.results.keys()
            self._object(
                f"Named in must_pass, but not passing on {DESCRIPTIONS[Tree.RECHECK]}",
                recheck,
                (
                    test
                    for test in map(self._known, tests)
                    if test.id not in recheck.passed
                    and (test.id in in_base or recheck.could_not_load(test))
                ),
            )
        if tests and len(self._notes.reasons) == before:
            self._notes.checked.append(f"Named in must_pass, and passing: {listing(tests)}.")

    def _nothing_regresses(self, may_break: set[str]) -> None:
        baseline = self._trees[Tree.BASELINE]
        owed = [test for test in baseline.results.values() if test.id in baseline.passed]
        excused = [test.id for test in owed if test.id in may_break]
        owed = [test for test in owed if test.id not in may_break]
        before = len(self._notes.reasons)
        broken: dict[str, Result] = {}
        for tree in (Tree.HEAD, Tree.RECHECK):
            if standing := self._distinct.get(tree):
                kept = standing.passed | self._successors.of(tree).keys()
                lost = [test for test in owed if test.id not in kept]
                self._object(f"Passed on the base, but not on {DESCRIPTIONS[tree]}", standing, lost)
                broken |= {test.id: test for test in lost}
                if lost and standing.crashed:
                    problem = standing.trials[0].problem
                    self._notes.reasons.append(sentence(f"There, the verifier {problem}"))
        if broken:
            self._notes.reasons.append(_if_intended(list(broken.values())))
        if moves := [f"{old} to {new}" for old, new in self._successors.of(Tree.HEAD).items()]:
            self._notes.checked.append(f"Taken as moved, renamed or renumbered: {listing(moves)}.")
        if not owed:
            self._notes.not_checked.append("Regressions: no test passed on the base.")
        elif len(self._notes.reasons) == before:
            both = ", with the worker's tests and with the base's"
            self._notes.checked.append(
                f"What passed on the base {short(baseline.commit)} ({count(len(owed), 'test')}) "
                f"still passes{both if Tree.RECHECK in self._distinct else ''}."
            )
        if excused:
            self._notes.not_checked.append(f"Allowed to break: {listing(excused)}.")

    def _nothing_new_fails(self, may_break: set[str]) -> None:
        baseline, head = self._trees[Tree.BASELINE], self._head
        # `may_break` is for old tests that the source breaks, not for what the worker wrote.
        recheck_results = self._trees[Tree.RECHECK].results.keys()
        only_tests = self._trees[Tree.RECHECK] is baseline
        accounted = baseline.passed - may_break if only_tests else baseline.passed
        accounted = accounted | baseline.ever_failed.keys() | self._successors.still_failing
        if not only_tests:
            accounted |= may_break & (baseline.results.keys() | recheck_results)
        self._object(
            "Fails on the worker's commit, and did not fail on the base",
            head,
            (test for test in head.ever_failed.values() if test.id not in accounted),
        )
        # A runner that stops at its first failure leaves the rest of the base's tests unseen.
        if baseline.ever_failed and (recheck := self._distinct.get(Tree.RECHECK)):
            self._object(
                f"Never reached on the base, and fails on {DESCRIPTIONS[Tree.RECHECK]}",
                recheck,
                (
                    test
                    for test in recheck.ever_failed.values()
                    if not (test.id in baseline.results or test.id in may_break)
                    and test.id not in self._successors.still_failing
                    and not (test.load_failure or baseline.could_not_load(test))
                ),
            )
        old = [test for test in baseline.ever_failed if test in head.ever_failed]
        self._notes.already_failing = old
        if old:
            self._notes.checked.append(f"Already failing on the base, and still: {listing(old)}.")
        gone = [
            test.id
            for test in baseline.ever_failed.values()
            if not (test.load_failure or test.id in head.passed or test.id in head.ever_failed)
        ]
        if gone:
            self._notes.not_checked.append(
                f"Failed on the base, and no longer run: {listing(gone)}."
            )

    def _witnesses(self, may_break: set[str]) -> None:
        moved = self._successors.moved().values()
        witnesses, why_none = WitnessSearch(self._trees, self._edits, may_break, set(moved)).run()
        self._notes.witnesses = witnesses
        if not witnesses and not self._proof.hidden_tests:
            self._notes.reasons.append(
                f"There is no witness: {why_none}. If no tested behaviour is meant to change, "
                'a person can rejudge this commit with the proof "no-regression".'
            )

    def _select(self, option: str, patterns: Sequence[str]) -> list[str]:
        selected: dict[str, None] = {}
        unmatched = 0
        for pattern in patterns:
            tests = self._catalogue.select(pattern)
            selected.update(dict.fromkeys(tests))
            if not tests:
                unmatched += 1
                nearest = self._catalogue.nearest(pattern) if unmatched <= NAMES_SHOWN else None
                hint = f" The nearest is {nearest}." if nearest else ""
                self._notes.reasons.append(
                    f"{option} names {pattern}, which matches no test.{hint}"
                )
        return list(selected)

    def _known(self, test: str) -> Result:
        return next(each.results[test] for each in self._trees.values() if test in each.results)

    def _object(self, complaint: str, standing: Standing, tests: Iterable[Result]) -> None:
        if fates := [standing.fate(test) for test in tests]:
            self._notes.reasons.append(f"{complaint}: {listing(fates)}.")


def _if_intended(broken: Sequence[Result]) -> str:
    """Names few enough to be given whole: the tests, or else their files or packages."""
    names = [test.id for test in broken]
    if len(names) > NAMES_SHOWN:
        names = list(dict.fromkeys(test.place or test.id for test in broken))
    return (
        "If the todo means to change that behaviour, a person can rejudge this commit "
        f"with may_break: {listing(names, _NAMES_TO_GIVE)}."
    )


def _described(check: Result) -> str:
    return f"{check.id} ({check.detail[:160]})" if check.detail else check.id
