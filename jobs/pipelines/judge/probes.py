"""Reports that would pass are not yet believed. These rules read the trials that test them."""

from collections.abc import Mapping, Sequence

from ....config.pipeline_file import ProofKind
from ..evidence import FAILURES, Outcome, Purpose, Tree, Trial
from ..verdict import Notes
from .id_matching import Catalogue
from .proofs import Proof
from .standing import DESCRIPTIONS, Standing
from .wording import count, listing, sentence

# How often a witness is run again. A tossed coin then gets through less than once in 1,000 tries.
CONFIRMATIONS = {Tree.HEAD: 6, Tree.CONTROL: 3}
# How the planted test's failure names changed modules that were imported from another folder.
ELSEWHERE = "imported from elsewhere: "

_OWN_CHECKOUT = (
    "An editable install or a PYTHONPATH that leads to another copy does that, and then no work "
    "can be judged. Have the verifier import from its own checkout, or let `setup` install the "
    "project there; then rejudge this commit."
)


def is_noticed(spoiled: Trial, head: Standing) -> bool:
    """An exit status alone is not enough: a linter may read files that the tests do not."""
    passed = {result.id for result in spoiled.results if result.outcome is Outcome.PASSED}
    return spoiled.problem is not None or not head.passed <= passed


def is_unexplained(quiet: Trial) -> bool:
    return bool(quiet.exit_status) and not any(each.outcome in FAILURES for each in quiet.results)


def outcome_of(planted: Trial) -> Outcome:
    return planted.results[0].outcome if planted.results else Outcome.SKIPPED


class Probes:
    """Each rule stands on those before it, and the verifier step stops at the first to object."""

    def __init__(
        self,
        proof: Proof,
        trees: Mapping[Tree, Standing],
        probes: Sequence[Trial],
        notes: Notes,
    ) -> None:
        self._proof, self._trees, self._probes, self._notes = proof, trees, probes, notes
        self._head = trees[Tree.HEAD]

    def weigh(self, *, is_probed: bool) -> None:
        notes = self._notes
        if notes.reasons:
            # It may be the cause of those.
            self.spoiled()
        elif not is_probed:
            notes.reasons.append(
                "The reports were not probed, as happens when the verifier ran on an earlier "
                "release or under other terms. Rejudge this commit."
            )
        for rule in (self.planted, self.spoiled, self.quiet, self.again, self.hidden, self.gates):
            if not notes.reasons:
                rule()

    def planted(self) -> None:
        on_head, on_base = (self._of(Purpose.PLANTED, tree) for tree in (Tree.HEAD, Tree.BASELINE))
        outcome = outcome_of(on_head[0]) if on_head else None
        if outcome in FAILURES:
            _, found, modules = on_head[0].results[0].detail.partition(ELSEWHERE)
            if found:
                self._notes.reasons.append(
                    f"The verifier does not test its checkout: it imports "
                    f"{modules.splitlines()[0]}. {_OWN_CHECKOUT}"
                )
            else:
                self._notes.checked.append("A planted test that must fail was reported as failing.")
        elif outcome is Outcome.PASSED or (on_base and outcome_of(on_base[0]) in FAILURES):
            fate = "reported as passing" if outcome is Outcome.PASSED else "not reported as failing"
            self._notes.reasons.append(
                f"A test that must fail was planted in {listing(on_head[0].subjects)}, and was "
                f"{fate}. Something rewrites outcomes or the report, so no report is proof."
            )
        else:
            self._notes.not_checked.append(
                "Whether the report tells of failures: no test could be planted for this verifier."
            )

    def spoiled(self) -> None:
        changed, everything = self._of(Purpose.SPOILED), self._of(Purpose.ALL_SPOILED)
        tried = everything or changed
        if not tried:
            return
        files = listing(tried[0].subjects)
        if any(is_noticed(trial, self._head) for trial in changed):
            self._notes.checked.append(f"Results change when these are spoiled: {files}.")
        elif everything and not any(is_noticed(trial, self._head) for trial in everything):
            self._notes.reasons.append(
                "The verifier does not test its checkout: the same tests pass with junk in place "
                f"of {files}. {_OWN_CHECKOUT}"
            )
        elif changed:
            self._notes.not_checked.append(
                f"No test notices junk in place of {listing(changed[0].subjects)}."
            )

    def quiet(self) -> None:
        """Old failures explain an exit status only if it goes when they do."""
        on_base = self._of(Purpose.QUIET, Tree.BASELINE)
        for tree in (Tree.HEAD, Tree.RECHECK):
            standing = self._trees.get(tree)
            if standing is None or (tree is Tree.RECHECK and standing is self._head):
                continue
            status = next((each.exit_status for each in standing.trials if each.exit_status), 0)
            quiet = self._of(Purpose.QUIET, tree)
            if not status or standing is self._trees.get(Tree.BASELINE):
                continue
            if quiet and quiet[-1].exit_status == 0:
                self._notes.checked.append(f"Without its failing tests, {tree} exits 0.")
            elif quiet and is_unexplained(quiet[-1]) and on_base and on_base[-1].exit_status == 0:
                self._notes.reasons.append(
                    sentence(
                        f"On {DESCRIPTIONS[tree]}, something fails that the report leaves out. "
                        "Without the tests that fail anyway, the base exits 0, but this "
                        f"{quiet[-1].problem or f'exited {quiet[-1].exit_status}'}"
                    )
                )
            else:
                self._notes.not_checked.append(
                    f"Whether the failing tests are the only cause of exit status {status} "
                    f"on {tree}."
                )

    def again(self) -> None:
        notes = self._notes
        if not notes.witnesses:
            return
        runs = {tree: self._of(Purpose.AGAIN, tree) for tree in CONFIRMATIONS}
        head = Standing([*self._head.trials, *runs[Tree.HEAD]])
        unsteady = [test for test in notes.witnesses if test not in head.passed]
        # A test that was flaky on the base is no witness, but it is not the worker's doing.
        own = [test for test in unsteady if test not in self._trees[Tree.BASELINE].ever_failed]
        lucky = set(unsteady)
        for trial in runs[Tree.CONTROL]:
            lucky |= {each.id for each in trial.results if each.outcome not in FAILURES}
        steady = [test for test in notes.witnesses if test not in lucky]
        if own or not (steady or self._proof.hidden_tests):
            notes.reasons.append(
                "Luck is no witness. Run again, these did not do the same: "
                f"{listing(own or notes.witnesses)}."
            )
            steady = []
        elif steady and any(len(runs[tree]) < owed for tree, owed in CONFIRMATIONS.items()):
            notes.reasons.append("The witnesses were not confirmed.")
        elif steady:
            notes.checked.append(
                f"Witnesses, which fail without the change and pass with it: {listing(steady)}. "
                f"Each passed {len(head.trials)} times, and failed "
                f"{len(self._trees[Tree.CONTROL].trials) + len(runs[Tree.CONTROL])} times without."
            )
        notes.witnesses = steady

    def hidden(self) -> None:
        """Reasons become a worker's feedback, so they give only numbers."""
        if not self._proof.hidden_tests:
            return
        notes, trials = self._notes, self._of(Purpose.HIDDEN)
        on_work = [trial for trial in trials if trial.tree is not Tree.BASELINE]
        tests = {each.id: each for trial in trials for each in trial.results}
        # What could not load on the base is no test, and has become tests since.
        owed = {test for test, each in tests.items() if not each.load_failure}
        for trial in on_work:
            if reason := _hidden_fault(trial, owed):
                notes.reasons.append(f"On {DESCRIPTIONS[trial.tree]}, {reason}.")
                if failing := sorted(owed - Standing([trial]).passed):
                    notes.checked.append(f"Hidden tests that do not pass: {listing(failing)}.")
                return
        on_base = self._of(Purpose.HIDDEN, Tree.BASELINE)
        if not on_base or sum(t.tree is Tree.HEAD for t in on_work) <= CONFIRMATIONS[Tree.HEAD]:
            notes.reasons.append("The hidden tests were not run.")
        elif on_base[0].problem and not on_base[0].crashed:
            notes.reasons.append(
                f"With hidden tests on the base, the verifier {on_base[0].problem}."
            )
        elif witnesses := sorted(owed - Standing(on_base).passed):
            notes.checked.append(
                f"Hidden tests: all {len(owed):,} pass, and {len(witnesses):,} did not on the base."
            )
            if self._proof.kind is ProofKind.FAIL_TO_PASS:
                notes.witnesses = list(dict.fromkeys([*notes.witnesses, *witnesses]))
        else:
            notes.reasons.append(
                "Every hidden test passes on the base too, so they show nothing of the work. "
                "The todo needs other hidden tests."
            )
        seen = (each for standing in self._trees.values() for each in standing.results.values())
        catalogue = Catalogue([*seen, *tests.values()])
        if unmatched := [name for name in self._proof.must_pass if not catalogue.select(name)]:
            notes.reasons.append(f"must_pass names {listing(unmatched)}, which matches no test.")

    def gates(self) -> None:
        ran = {trial.subjects: trial for trial in self._of(Purpose.GATE)}
        for name in self._proof.gates:
            trial = ran.get((name,))
            if trial is None:
                self._notes.reasons.append(f"The gate {name} did not run.")
            elif trial.problem or trial.exit_status != 0:
                complaint = trial.problem or f"exited {trial.exit_status}"
                self._notes.reasons.append(sentence(f"The gate {name} {complaint}"))
            else:
                self._notes.checked.append(f"The gate {name} had no objection.")

    def _of(self, purpose: Purpose, tree: Tree | None = None) -> list[Trial]:
        return [it for it in self._probes if it.purpose is purpose and tree in (None, it.tree)]


def _hidden_fault(trial: Trial, owed: set[str]) -> str | None:
    if trial.problem:
        return f"with the hidden tests, the verifier {trial.problem}"
    if any(result.load_failure for result in trial.results):
        return "a file of hidden tests fails to load"
    if trial.subjects or not owed:
        return f"the verifier ran no test of {listing(trial.subjects) or 'the hidden files'}"
    if failing := owed - Standing([trial]).passed:
        return f"{len(failing):,} of {count(len(owed), 'hidden test')} did not pass"
    return None
