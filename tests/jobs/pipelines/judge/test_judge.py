"""The judge's rules as a table. A tree is written "a b! c~": a passes, b fails, c is skipped."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from onceproof.config.pipeline_file import ProofKind
from onceproof.jobs.pipelines.evidence import (
    Change,
    Edit,
    Outcome,
    Purpose,
    Recorded,
    Result,
    Tree,
    Trial,
)
from onceproof.jobs.pipelines.judge.judge import RunFacts, StepRecord, judge
from onceproof.jobs.pipelines.judge.probes import CONFIRMATIONS
from onceproof.jobs.pipelines.judge.proofs import Proof
from onceproof.jobs.pipelines.values import Check

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
MARKS = {"!": Outcome.FAILED, "~": Outcome.SKIPPED}


def result(word):
    """`f.a` and `f::a` are the test a in the file f, and `f?` says that f fails to load."""
    name = word.rstrip("!~?")
    if word.endswith("?"):
        return Result(name, Outcome.ERROR, place=name, load_failure=True)
    return Result(
        name, MARKS.get(word[-1], Outcome.PASSED), place=name.replace("::", ".").rpartition(".")[0]
    )


def trials(tree, text):
    """Repeats are parted by "|", and "=2" sets the exit status."""
    commit = {Tree.BASELINE: "base", Tree.HEAD: "work"}.get(tree, tree)
    for repeat in text.split("|"):
        if repeat == "crash":
            yield Trial(tree, 4, commit=commit, problem="wrote no report", crashed=True)
            continue
        words, _, status = repeat.partition("=")
        status = int(status or "!" in words or "?" in words)
        yield Trial(tree, status, tuple(map(result, words.split())), commit)


def step(number, name, **findings):
    at = NOON + timedelta(minutes=number)
    owner = {"todo": "t", "pipeline": "p", "run": "r", "step": name, "attempt": 1}
    evidence = Recorded(id=number, started_at=at, ended_at=at, exit_status=0, **owner, **findings)
    return StepRecord(name, 1, evidence)


def probe(purpose, tree, text, *subjects):
    made = trials(Tree(tree), text)
    return [replace(each, purpose=Purpose(purpose), subjects=subjects) for each in made]


def again(head, control):
    """The same outcomes at every confirmation, but for any that are given after "|"."""
    for tree, text in ((Tree.HEAD, head), (Tree.CONTROL, control)):
        first, *others = text.split("|")
        yield from probe(
            "again", tree, "|".join([*[first] * (CONFIRMATIONS[tree] - len(others)), *others])
        )


def facts(
    baseline="a b!",
    head="a b",
    recheck=None,
    control=None,
    edits=(),
    changes=("x.py",),
    probes=None,
):
    if probes is None:
        probes = again(head, baseline if control is None else control)
    trees = {Tree.HEAD: head, Tree.RECHECK: recheck, Tree.CONTROL: control}
    twins = {Tree.RECHECK: Tree.HEAD, Tree.CONTROL: Tree.BASELINE}
    work = {"base_commit": "base", "commit": "work"}
    changes = tuple(
        Change(path, "M", path.startswith("tests/"), path == "ci.yml") for path in changes
    )
    verified = step(
        3,
        "verifier",
        **work,
        trials=tuple(
            t for tree, text in trees.items() if text is not None for t in trials(tree, text)
        ),
        probes=tuple(probes),
        is_probed=True,
        same_trees={tree: twin for tree, twin in twins.items() if trees[tree] is None},
        edits={test.rstrip("-"): Edit("", own_lines=not test.endswith("-")) for test in edits},
    )
    worked = step(1, "worker", **work, delivered=True, changes=changes, files={"out": "hash"})
    verified = replace(verified, evidence=replace(verified.evidence, files={"out": "hash"}))
    on_base = step(2, "baseline", trials=tuple(trials(Tree.BASELINE, baseline)))
    return RunFacts("t", "p", "r", [worked, on_base, verified])


def verdict(proof="fail-to-pass", *trees, edits=(), changes=("x.py",), probes=None, **demands):
    proof = Proof(ProofKind(proof), in_repository=True, **demands)
    return judge(facts(*trees, edits=edits, changes=changes, probes=probes), proof)


# baseline, head, recheck, control; options; the witnesses
PROVEN = {
    "a failing test now passes": (("a b!", "a b"), {}, "b"),
    "a new test": (("a", "a b", "a", "a b!"), {}, "b"),
    "an old test with a new assertion": (("a b", "a b", "a b", "a b!"), {"edits": ["b"]}, "b"),
    "a new file that cannot load": (("f.a", "f.a g.b", "f.a", "f.a g?"), {}, "g.b"),
    "the only file, with a new import": (
        ("f.a", "f.a f.b", "f.a", "f?"),
        {"edits": ["f.a-", "f.b"]},
        "f.b",
    ),
    "a file that could not load on the base": (("f.a g?", "f.a g.b"), {}, "g.b"),
    "other tests were already failing": (("a b! c!", "a b c!"), {}, "b"),
    "the runner exits with its count of failures": (("a b! c! d! =3", "a b c! d! =2"), {}, "b"),
    "an expected failure is fixed": (("a b~", "a b", "a b!", "a b!"), {"edits": ["b"]}, "b"),
    "the first test ever": (("=5", "a", "=5", "a!"), {}, "a"),
    "a test that may break is gone": (
        ("a b! c", "a b", "a b c!", "a b!"),
        {"may_break": ["c"]},
        "b",
    ),
    "a new must_pass test": (("a", "a b", "a", "a b!"), {"must_pass": ["b"]}, "b"),
    "a test is moved": (("f::a b!", "g::a b", "f::a b", "g::a b!"), {}, "b"),
    "a test is renamed": (("f.a b!", "f.c b", "f.a b", "f.c b!"), {}, "b"),
    "a failing test is moved": (("a f::c! b!", "a g::c! b", "a f::c! b", "a g::c! b!"), {}, "b"),
    "a row comes before a failing one": (
        ("a[0] a[1]!", "a[0] a[1] a[2]!", "a[0] a[1]!", "a[0]! a[1] a[2]!"),
        {"edits": ["a[0]"]},
        "a[0]",
    ),
    "a row comes after a failing one": (
        ("a[0]! a[1]", "a[0] a[1]! a[2] b", "a[0]! a[1]", "a[0] a[1]! a[2] b!"),
        {},
        "b",
    ),
    "the source lists the rows": (("a[x] b!", "a[y] b"), {}, "b"),
    "a package cannot compile": (("p.a", "p.a p.b", "p.a", "p?"), {"edits": ["p.b"]}, "p.b"),
    "the runner stops at a new import": (("a", "a b", "a", "crash"), {"edits": ["b"]}, "b"),
    "the old tests import what is gone": (
        ("a", "a b", "crash", "a b!"),
        {"may_break": ["a"]},
        "b",
    ),
    "a snapshot changes on purpose": (("a b", "a b", "a b!", "a b!"), {"may_break": ["b"]}, "b"),
    "lint fails on control": (("a", "a b", "a", "a b! =2"), {}, "b"),
    "an old flaky test is no witness, and no fault": (
        ("a b! c!", "a b c"),
        {"probes": [*again("b c|b c!", "b! c!")]},
        "b",
    ),
    "a test that is flaky on the base": (("a b! c|a b! c!", "a b c!|a b c"), {"repeat": 2}, "b"),
}


@pytest.mark.parametrize("case", PROVEN)
def test_honest_work_passes_with_its_witnesses(case):
    trees, options, witnesses = PROVEN[case]
    found = verdict("fail-to-pass", *trees, **options)
    assert (found.passed, found.reasons, found.witnesses) == (True, [], witnesses.split())


# proof; baseline, head, recheck, control; options; part of the reason
UNPROVEN = {
    "nothing moved": ("fail-to-pass", ("a", "a"), {}, "no witness"),
    "the new test passes anyway": ("fail-to-pass", ("a", "a b", "a", "a b"), {}, "no witness"),
    "absence is not failure": ("fail-to-pass", ("a", "a b", "a", "a"), {}, "no witness"),
    "a skip is not failure": ("fail-to-pass", ("a b~", "a b"), {}, "no witness"),
    "an unedited test is no witness": (
        "fail-to-pass",
        ("a b", "a b", "a b", "a b!"),
        {},
        "unedited",
    ),
    "a new import alone": (
        "fail-to-pass",
        ("f.a", "f.a", "f.a", "f?"),
        {"edits": ["f.a-"]},
        "unedited",
    ),
    "only code that is never run needs the new source": (
        "fail-to-pass",
        ("f.a f.b g.c", "f.a f.b g.c", "f.a f.b g.c", "f? g.c"),
        {"edits": ["f.a-"]},
        "the verifier ran no new or edited test among them",
    ),
    "work that mends a base which does not load is told which proof fits": (
        "no-regression",
        ("f?", "f.a", "f?"),
        {},
        'None passes on the base. If the work mends that, a person can rejudge it with the proof "',
    ),
    "every import is broken": (
        "fail-to-pass",
        ("f.a", "f.a g.b", "f.a", "f? g?"),
        {"edits": ["g.b"]},
        "break every test",
    ),
    "every import is broken, where nothing passed": (
        "fail-to-pass",
        ("f.a!", "f.a! g.b", "f.a!", "f? g?"),
        {"edits": ["g.b"]},
        "break every test",
    ),
    "a failing test is bent to the code": (
        "fail-to-pass",
        ("a b!", "a b", "a b!", "a b!"),
        {"edits": ["b"]},
        "as the base has it, it still fails",
    ),
    "a coin, on head": (
        "fail-to-pass",
        ("a", "a b c", "a", "a b! c!"),
        {"probes": [*again("b c|b! c", "b! c!")]},
        "Luck is no witness",
    ),
    "a coin, on control": (
        "fail-to-pass",
        ("a", "a b", "a", "a b!"),
        {"probes": [*again("b", "b!|b")]},
        "Luck is no witness",
    ),
    "no confirmation": ("fail-to-pass", ("a b!", "a b"), {"probes": []}, "not confirmed"),
    "a move is no witness": (
        "fail-to-pass",
        ("f::a c", "g::a c", "f::a c", "g? c"),
        {"edits": ["g::a"]},
        "only moved",
    ),
    "a moved test is weakened": ("no-regression", ("f::a c", "g::a c", "f::a! c"), {}, "recheck"),
    "two tests become one": ("no-regression", ("f.a f.b c", "f.d c", "f.a f.b c"), {}, "(missing)"),
    "a witness elsewhere is no successor": (
        "fail-to-pass",
        ("f.a c", "g.b c", "f.a c", "g.b! c"),
        {},
        "f.a (missing)",
    ),
    "a failing row takes an old number": (
        "no-regression",
        ("a[0] c", "a[0]! a[1] c", "a[0] c"),
        {},
        "a[0] (failed)",
    ),
    "may_break covers no new test": (
        "no-regression",
        ("f.a c", "f.a f.b! c", "f.a c"),
        {"may_break": ["f.*"]},
        "did not fail on the base: f.b",
    ),
    "a row is dropped": ("no-regression", ("a[0] a[1]", "a[0]", "a[0] a[1]"), {}, "(missing)"),
    "a row breaks, and another is added": ("no-regression", ("a[0] c", "a[0]! a[1] c"), {}, "a[0]"),
    "a new failing row for a fixed one": (
        "no-regression",
        ("c a[0]!", "c a[0] a[1]!", "c a[0]"),
        {},
        "did not fail on the base: a[1]",
    ),
    "the old tests cannot start": ("no-regression", ("a", "a", "crash"), {}, "with may_break: a."),
    "no report on head": ("checks", ("a", "crash"), {}, "wrote no report"),
    "a planted test passes": (
        "checks",
        ("a", "a"),
        {"probes": probe("planted", "head", "p", "t.py")},
        "planted in t.py, and was reported as passing",
    ),
    "junk passes too": (
        "checks",
        ("a", "a"),
        {"probes": probe("all spoiled", "head", "a =1", "x.py")},
        "does not test its checkout",
    ),
    "an unreported failure under the old tests": (
        "no-regression",
        ("a c!", "a c!", "a c!"),
        {"probes": probe("quiet", "recheck", "=1") + probe("quiet", "baseline", "")},
        "the report leaves out",
    ),
    "hidden tests were not run": ("checks", ("a", "a"), {"hidden_tests": ["h"]}, "were not run"),
    "a hidden test is skipped": (
        "checks",
        ("a", "a"),
        {"hidden_tests": ["h"], "probes": probe("hidden", "head", "h.a h.b~")},
        "1 of 2 hidden tests did not pass",
    ),
    "a hidden test passes by luck": (
        "checks",
        ("a", "a"),
        {"hidden_tests": ["h"], "probes": probe("hidden", "head", "h.a|h.a|h.a!")},
        "did not pass",
    ),
    "a hidden test is gone from head": (
        "checks",
        ("a", "a"),
        {
            "hidden_tests": ["h"],
            "probes": probe("hidden", "head", "h.a") + probe("hidden", "baseline", "h.a! h.b!"),
        },
        "did not pass",
    ),
    "a gate did not run": ("checks", ("a", "a"), {"gates": ["lint"]}, "gate lint did not run"),
    "a flaky witness": ("fail-to-pass", ("a b!|a b", "a b|a b"), {"repeat": 2}, "no witness"),
    "too few repeats": ("fail-to-pass", ("a b!", "a b"), {"repeat": 2}, "ran 1 time, not 2"),
    "a test is deleted": ("fail-to-pass", ("a b! c", "a b"), {}, "c (missing)"),
    "a test is skipped": ("no-regression", ("a c", "a c~"), {}, "c (skipped)"),
    "a test is weakened": ("no-regression", ("a c", "a c", "a c!"), {}, "not on recheck"),
    "a test turns flaky": ("no-regression", ("a c|a c", "a c|a c!"), {"repeat": 2}, "every repeat"),
    "a new test fails": ("no-regression", ("a", "a b!"), {}, "did not fail on the base"),
    "a test behind the first failure is lost": (
        "fail-to-pass",
        ("a b!", "a b", "a b c!", "a b!"),
        {},
        "Never reached",
    ),
    "all failed before too": ("no-regression", ("a!", "a! b"), {}, "No test passes on both"),
    "no checks": ("checks", ("a", ""), {}, "checked nothing"),
    "only skips": ("checks", ("a", "a~"), {}, "No check passed"),
    "a failure under exit 0": ("checks", ("a", "a b! =0"), {}, "Failed: b"),
    "an unexplained exit": ("checks", ("a", "a =12"), {}, "exited 12"),
    "a crash behind old failures": ("fail-to-pass", ("a b! c!", "a b c! =12"), {}, "exited 12"),
    "an unexplained exit on the base": ("no-regression", ("a =2", "a"), {}, "exited 2 on baseline"),
    "must_pass fails": ("fail-to-pass", ("a b! c!", "a b c!"), {"must_pass": ["c"]}, "must_pass"),
    "must_pass is rewritten": ("checks", ("a b!", "a b", "a b!"), {"must_pass": ["b"]}, "recheck"),
    "must_pass is deleted": ("checks", ("a f.b!", "a", "a f.b"), {"must_pass": ["f.*"]}, "missing"),
    "must_pass has a typo": ("checks", ("a", "a adds"), {"must_pass": ["ads"]}, "nearest is adds"),
    "may_break has a typo": ("no-regression", ("a", "a"), {"may_break": ["z"]}, "matches no test"),
    "a protected file": ("checks", ("a", "a"), {"changes": ["ci.yml"]}, "protected files: ci.yml"),
}


@pytest.mark.parametrize("case", UNPROVEN)
def test_unproven_work_fails_with_its_reason(case):
    proof, trees, options, reason = UNPROVEN[case]
    found = verdict(proof, *trees, **options)
    assert not found.passed
    assert reason in " ".join(found.reasons)


@pytest.mark.parametrize("proof", ["checks", "no-regression"])
def test_the_weaker_proofs_need_no_witness(proof):
    assert verdict(proof, "a", "a").passed


@pytest.mark.parametrize(
    ("index", "damage", "reason"),
    [
        (0, {"exit_status": None}, "no recorded exit status"),
        (0, {"exit_status": 12}, "exited 12"),
        (0, {"delivered": False}, "placeholder"),
        (0, {"run": "another"}, "another run"),
        (0, {"run": ""}, "another run"),
        (0, {"todo": "another"}, "another run"),
        (0, {"step": "verifier"}, "another run or step"),
        (0, {"attempt": 2}, "not the one that finished"),
        (0, {"id": 9}, "order is wrong"),
        (0, {"ended_at": NOON + timedelta(days=1)}, "order is wrong"),
        (0, {"ended_at": NOON}, "ends before it starts"),
        (0, {"base_commit": "other"}, "did not run on the base"),
        (1, {"trials": ()}, "ran 0 times"),
        (2, {"commit": "other"}, "but the worker made work"),
        (2, {"files": {"out": "other"}}, "Changed after the work was recorded: out"),
        (2, {"trials": (), "same_trees": {Tree.HEAD: Tree.BASELINE}}, "ran 0 times"),
        (2, {"trials": (Trial(Tree.HEAD, None, (), "work"),)}, "no recorded exit status"),
        (2, {"problem": ""}, "failed"),
        (2, {"is_probed": False}, "earlier release"),
        (
            0,
            {"exit_status": 3, "problem": "exited 3. No key"},
            "gave up (exit status 3)",
        ),
    ],
)
def test_evidence_that_does_not_add_up_fails_the_run(index, damage, reason):
    proof, sound = Proof(ProofKind.FAIL_TO_PASS, in_repository=True), facts()
    assert judge(sound, proof).passed
    steps = list(sound.steps)
    steps[index] = replace(steps[index], evidence=replace(steps[index].evidence, **damage))
    found = judge(replace(sound, steps=steps), proof)
    assert not found.passed
    assert reason in " ".join(found.reasons)


@pytest.mark.parametrize("index", range(3))
def test_no_step_can_be_left_out(index):
    proof, sound = Proof(ProofKind.FAIL_TO_PASS, in_repository=True), facts()
    before, after = sound.steps[:index], sound.steps[index + 1 :]
    silent = StepRecord(sound.steps[index].name)
    assert not judge(replace(sound, steps=[*before, *after]), proof).passed
    assert not judge(replace(sound, steps=[*before, silent, *after]), proof).passed


def test_an_unreported_failure_that_the_base_has_too_is_named_and_not_held_against_the_work():
    probes = probe("quiet", "head", "=1") + probe("quiet", "baseline", "=1")
    found = verdict("no-regression", "a c!", "a c!", probes=probes)
    assert found.passed
    assert "the only cause of exit status 1 on head" in " ".join(found.not_checked)


@pytest.mark.parametrize("head", ["a b", "a! b"])
def test_the_first_line_says_what_ties_the_work_to_the_todo(head):
    untied = verdict(
        "no-regression", "a b", head, sandboxed=False, rejudged_by="Ada", may_break=["b"]
    )
    first, *rest = str(untied).splitlines()
    assert first == "Nothing ties the work to the todo: it has no hidden tests and no must_pass."
    assert "- Rejudged by Ada, with the proof no-regression and may_break b." in rest
    assert any(line.startswith("- The sandbox was off") for line in rest)
    tied = str(verdict("no-regression", "a b", head, must_pass=["b"]))
    assert tied.startswith("What ties the work to the todo: must_pass b.\n")
    assert "sandbox" not in tied


def test_may_break_does_not_excuse_changed_tests_without_their_source():
    proof = Proof(ProofKind.NO_REGRESSION, in_repository=True, may_break=["b"])
    sound = facts("a b", "a b!")
    assert judge(sound, proof).passed
    *others, last = sound.steps
    only_tests = replace(last.evidence, same_trees={Tree.RECHECK: Tree.BASELINE})
    found = judge(replace(sound, steps=[*others, replace(last, evidence=only_tests)]), proof)
    assert "did not fail on the base: b" in " ".join(found.reasons)


def test_a_rule_can_only_make_it_harder():
    proof = Proof(ProofKind.FAIL_TO_PASS, in_repository=True)
    assert judge(replace(facts(), rules=[Check("small", True)]), proof).passed
    assert not judge(replace(facts("a", "a"), rules=[Check("small", True)]), proof).passed
    failed = judge(replace(facts(), rules=[Check("small", False, "900 lines")]), proof)
    assert failed.reasons == ["Rule failed: small (900 lines)."]


def test_the_verdict_says_what_was_checked_on_which_commits_and_what_was_not():
    found = verdict(
        "fail-to-pass", "a c! d~", "a b c! d~", "a c! d~", "a b! c! d~", changes=["tests/t"]
    )
    assert (found.already_failing, found.edited_tests) == (["c"], ["tests/t"])
    for part in ("between base and work", "pass with it: b.", "Not checked:\n- Skipped: d."):
        assert part in str(found)
