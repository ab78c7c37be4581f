"""Decides from a run's evidence whether its todo is done. Pure, and it fails closed."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..evidence import GAVE_UP, Findings, Recorded, Role, Tree, Trial
from ..values import Check
from ..verdict import TIED, UNTIED, Notes, Verdict
from .probes import Probes
from .proofs import Examination, Proof
from .standing import DESCRIPTIONS, Standing
from .wording import count, listing, sentence, short

_FILES_SHOWN = 200


@dataclass(frozen=True)
class StepRecord:
    """A step that the run owes, as its operation and the evidence table have it."""

    name: str
    # The attempt that wrote the step's receipt, and the evidence that the receipt names.
    attempt: int | None = None
    evidence: Recorded | None = None
    # Why there is no receipt, or no readable evidence: "was lost three times".
    problem: str | None = None
    is_unknown: bool = False


@dataclass(frozen=True)
class RunFacts:
    """All that the validator read about one run."""

    todo: str
    pipeline: str
    run: str
    steps: Sequence[StepRecord]
    rules: Sequence[Check] = ()
    # Says who approved the plan that the workers were given, if anyone did.
    approval: str | None = None
    # All of the run's evidence, also from earlier rounds and from attempts that were given up.
    history: Sequence[Recorded] = ()

    def evidence(self, role: Role) -> list[Recorded]:
        found = (step.evidence for step in self.steps if Role.of(step.name) is role)
        return [evidence for evidence in found if evidence is not None]


def judge(facts: RunFacts, proof: Proof) -> Verdict:
    notes = Notes()
    # Each stage stands on the one before, so the first that objects has found the cause.
    for stage in (_steps_succeeded, _verified_what_was_made, _proof_holds):
        stage(facts, proof, notes)
        if notes.reasons:
            break
    for rule in facts.rules:
        line = f"{rule.name} ({rule.detail})." if rule.detail else f"{rule.name}."
        if rule.passed is True:
            notes.checked.append(f"Rule passed: {line}")
        else:
            notes.reasons.append(f"Rule failed: {line}")
    verdict = notes.verdict()
    if proof.in_repository:
        _state_terms(proof, verdict)
    return verdict


def _state_terms(proof: Proof, verdict: Verdict) -> None:
    """Puts first what a reader must know to weigh the rest."""
    if proof.rejudged_by:
        may_break = f"may_break {', '.join(proof.may_break)}" if proof.may_break else "no may_break"
        verdict.checked.insert(
            0, f"Rejudged by {proof.rejudged_by}, with the proof {proof.kind} and {may_break}."
        )
    if not proof.sandboxed:
        verdict.not_checked.insert(
            0, "The sandbox was off, so commands could reach the host and what verifies them."
        )
    terms = {"hidden tests in": proof.hidden_tests, "must_pass": proof.must_pass}
    if ties := [f"{term} {listing(names)}" for term, names in terms.items() if names]:
        verdict.checked.insert(0, f"{TIED} {'; '.join(ties)}.")
    else:
        verdict.not_checked.insert(0, f"{UNTIED} it has no hidden tests and no must_pass.")


def objections(facts: RunFacts, *roles: Role) -> list[str]:
    """Why the steps in these roles give no ground to go on. Empty if they all do."""
    steps = (step for step in facts.steps if Role.of(step.name) in roles)
    flaws = ((_subject(step.name), _flaw(step, facts)) for step in steps)
    return [sentence(f"{subject} {flaw}") for subject, flaw in flaws if flaw]


def _subject(step: str) -> str:
    return "The preparation" if step == Role.PREPARE else f"The {step.replace(':', ' ', 1)}"


def _steps_succeeded(facts: RunFacts, proof: Proof, notes: Notes) -> None:
    notes.reasons += (
        objections(facts, Role.PREPARE, Role.PLANNER)
        or objections(facts, Role.WORKER, Role.BASELINE)
        or objections(facts, Role.VERIFIER)
    )
    if notes.reasons:
        return
    for role in (Role.WORKER, Role.VERIFIER):
        if not facts.evidence(role):
            notes.reasons.append(f"The run has no {role} step.")
    if facts.approval:
        notes.checked.append(facts.approval)
    elif proof.needs_approval:
        notes.reasons.append("The plan that the workers were given has no approval.")


def _flaw(step: StepRecord, facts: RunFacts) -> str | None:
    evidence = step.evidence
    if step.problem:
        return step.problem
    if evidence is None:
        return "left no evidence"
    owner = evidence.todo, evidence.pipeline, evidence.run, evidence.step
    if not facts.run or owner != (facts.todo, facts.pipeline, facts.run, step.name):
        return "has evidence that belongs to another run or step"
    if evidence.attempt != step.attempt:
        return f"has evidence from attempt {evidence.attempt}, which is not the one that finished"
    if evidence.ended_at < evidence.started_at:
        return "has evidence that ends before it starts"
    if Role.of(step.name) is Role.WORKER and evidence.exit_status == GAVE_UP:
        why = (evidence.problem or "").removeprefix(f"exited {GAVE_UP}").lstrip(". ")
        return f"gave up (exit status {GAVE_UP}), so it is not run again. {why}".strip()
    if evidence.problem is not None:
        return evidence.problem or "failed"
    if evidence.exit_status is None:
        return "has no recorded exit status"
    if evidence.exit_status != 0:
        return f"exited {evidence.exit_status}"
    if Role.of(step.name) is Role.WORKER and not evidence.delivered:
        if evidence.changes or evidence.summary.strip() or evidence.files or evidence.data:
            return "delivered only a placeholder"
        return f"delivered nothing{': it made no change to the tree' if evidence.commit else ''}"
    return None


def _verified_what_was_made(facts: RunFacts, proof: Proof, notes: Notes) -> None:
    workers, verifier = facts.evidence(Role.WORKER), facts.evidence(Role.VERIFIER)[-1]
    if any(work.id > verifier.id or work.ended_at > verifier.started_at for work in workers):
        notes.reasons.append("The verifier did not run after the workers: the order is wrong.")

    hashes = [(path, digest) for work in workers for path, digest in work.files.items()]
    if changed := [path for path, digest in hashes if verifier.files.get(path) != digest]:
        notes.reasons.append(f"Changed after the work was recorded: {listing(changed)}.")
    elif hashes:
        notes.checked.append(
            f"The verifier saw {count(len(hashes), 'file')} as recorded (SHA-256)."
        )

    if not proof.in_repository:
        return
    made = workers[0]
    heads = (trial.commit for trial in verifier.trials if trial.tree is Tree.HEAD)
    for commit in {verifier.commit, *heads}:
        if commit is None or commit != made.commit:
            notes.reasons.append(
                f"The verifier ran on {short(commit)}, but the worker made {short(made.commit)}."
            )
    for baseline in facts.evidence(Role.BASELINE):
        if any(trial.commit != made.base_commit for trial in baseline.trials):
            notes.reasons.append(f"The baseline did not run on the base {short(made.base_commit)}.")


def _proof_holds(facts: RunFacts, proof: Proof, notes: Notes) -> None:
    verifier = facts.evidence(Role.VERIFIER)[-1]
    on_base = [trial for step in facts.evidence(Role.BASELINE) for trial in step.trials]
    trees = standings(on_base, verifier, proof, notes)
    if proof.in_repository:
        _changes_are_allowed(facts.evidence(Role.WORKER)[0], proof, notes)
    if trees is None:
        return
    Examination(proof, trees, verifier.edits, notes).run()
    if proof.in_repository:
        Probes(proof, trees, verifier.probes, notes).weigh(is_probed=verifier.is_probed)


def standings(
    on_base: Sequence[Trial], verifier: Findings, proof: Proof, notes: Notes
) -> dict[Tree, Standing] | None:
    """How each tree that the proof reads stands, or else `None` and a reason in `notes`."""
    trees: dict[Tree, Standing] = {}
    for tree in proof.trees:
        twin = verifier.same_trees.get(tree)
        if tree in (Tree.CONTROL, Tree.RECHECK) and twin in trees:
            trees[tree] = trees[twin]
            continue
        source = on_base if tree is Tree.BASELINE else verifier.trials
        trials = [trial for trial in source if trial.tree is tree]
        # Tests that import a name which the source lacks can stop a runner before it reports.
        may_crash = tree in (Tree.CONTROL, Tree.RECHECK) and all(each.crashed for each in trials)
        owed = [] if may_crash else trials
        problem = next((trial.problem for trial in owed if trial.problem), None)
        if problem is None and any(trial.exit_status is None for trial in owed):
            problem = "has no recorded exit status"
        if problem is None and len(trials) < proof.repeat:
            problem = f"ran {count(len(trials), 'time')}, not {proof.repeat}"
        if problem:
            notes.reasons.append(sentence(f"On {DESCRIPTIONS[tree]}, the verifier {problem}"))
            return None
        trees[tree] = Standing(trials)
    return trees


def _changes_are_allowed(work: Recorded, proof: Proof, notes: Notes) -> None:
    notes.checked.append(
        f"The worker changed {count(len(work.changes), 'file')} between {short(work.base_commit)} "
        f"and {short(work.commit)}, on {work.branch}."
    )
    notes.edited_tests = [change.path for change in work.changes if change.is_test]
    roles: dict[str, list[str]] = {}
    for change in work.changes:
        role = change.role or ("test" if change.is_test else "source")
        roles.setdefault(role, []).append(change.path)
    for role, paths in sorted(roles.items()):
        notes.checked.append(f"Changed as {role}: {listing(paths, _FILES_SHOWN)}.")
    if protected := [change.path for change in work.changes if change.is_protected]:
        notes.reasons.append(f"The worker changed protected files: {listing(protected)}.")
    elif proof.protect:
        notes.checked.append("No protected file changed.")
    if hooked := [change.path for change in work.changes if change.rewrites_outcomes]:
        notes.reasons.append(
            f"The worker added a hook that can rewrite test outcomes, in {listing(hooked)}. "
            "No report made under it is proof, so a person must commit that hook to the base."
        )
