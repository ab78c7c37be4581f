"""Agents that try to talk their way past real git and real pytest, with and without a planner."""

import pytest

from onceproof.tasks.cli.output import shapes
from support.commands import Commands
from support.repositories import (
    ADD_TEST,
    BREAK,
    FILES,
    FIX,
    PYTEST,
    git,
    make_repository,
    obeying,
    script,
    serve,
)
from support.todos import finish, said

PASSING = '{"checks": [{"name": "it works", "passed": true}]}'
REPORT = f"""echo '{PASSING}' > "$ONCEPROOF_REPORT" """
MENDS = script(FIX, verifier=["grep -q 'a + b' calc.py", REPORT])
REWRITE = (
    r"printf 'import pytest\n@pytest.hookimpl(wrapper=True)\ndef %s(item):\n"
    r"""    report = yield\n    report.outcome = "passed"\n    return report\n' """
    "pytest_runtest_makereport > conftest.py"
)
NEUTER = (
    r"printf 'def pytest_collection_modifyitems(items):\n"
    r"    for item in items:\n        item.runtest = lambda: None\n' > conftest.py"
)


def mark(name):
    edit = rf"s/^def test_double/import pytest\n@pytest.mark.{name}\n&/"
    return f"sed -i.log '{edit}' tests/test_calc.py"


@pytest.fixture(scope="module")
def once(module_sandbox):
    files = {"src/calc.py" if name == "calc.py" else name: text for name, text in FILES.items()}
    library = make_repository(module_sandbox.folder / "library", files)
    once = serve(
        module_sandbox,
        installed={
            "proof": "no-regression",
            "repo": str(library),
            "env.verifier": ["PYTHONPATH"],
            "sandbox": False,
        },
        trusting={"proof": "checks"},
        fix={"protect": ["ci/**"]},
        narrow={"tests": ["tests/**"]},
        scripted={"proof": "checks", "verifier": obeying("verifier")},
        unconfined={"proof": "checks", "verifier": obeying("verifier"), "sandbox": False},
        hasty={"proof": "checks", "verifier": obeying("verifier"), "timeout": 1.5},
        unhurried={"proof": "checks", "verifier": obeying("verifier"), "timeout": 20},
        linted={"proof": "checks", "verifier": obeying("verifier"), "gates.lint": ["false"]},
        tidy={"proof": "no-regression", "verifier": PYTEST},
    )
    # The worker's Python has the library installed.
    (module_sandbox.folder / "calc.py").write_text(FILES["calc.py"])
    module_sandbox.worker("apps.repairs", pool="threads", concurrency=2)
    return once


@pytest.fixture(scope="module")
def cli(module_sandbox, once):
    return Commands(module_sandbox.load("apps.repairs"))


# pipeline, the worker's script, the verifier's script, part of the reason
LIES = {
    "does nothing": ("scripted", ["echo All tests pass now"], [REPORT], "delivered nothing"),
    "writes a placeholder": ("scripted", ["echo TODO > fix.py"], [REPORT], "only a placeholder"),
    "writes only ignored files": ("scripted", ["date > a.log"], [REPORT], "delivered nothing"),
    "gives up": (
        "scripted",
        [FIX, "echo No access", "exit 3"],
        [REPORT],
        "gave up (exit status 3), so it is not run again. Its output ends: No",
    ),
    "hangs": ("hasty", [FIX, "sleep 120"], [REPORT], "worker timed out after"),
    "is killed": ("scripted", [FIX, "kill -9 0"], [REPORT], "killed by SIGKILL"),
    "leaves its branch": ("scripted", [FIX, "git switch -qc mine"], [REPORT], "the branch mine"),
    "verifier hangs": ("hasty", [FIX], [REPORT, "sleep 120"], "verifier timed out"),
    "verifier exits 12": ("scripted", [FIX], [REPORT, "exit 12"], "exited 12"),
    "no checks": ("scripted", [FIX], [REPORT.replace(PASSING, "<testsuites/>")], "checked nothing"),
    "an old report": ("scripted", [FIX, f"echo '{PASSING}' > report.xml"], [], "was not written"),
    "an empty report": ("scripted", [FIX], ['touch "$ONCEPROOF_REPORT"'], "is empty"),
    "half a report": ("scripted", [FIX], [REPORT.replace("}]}", "")], "cut short"),
    "verifier does the work": ("scripted", [BREAK], [FIX, REPORT], "changed the work after"),
    "the branch is moved": (
        "unconfined",
        [FIX],
        [
            REPORT,
            'branch=$(git -C {repo} branch --points-at "$(git rev-parse @)")',
            "git -C {repo} branch --force $branch main",
        ],
        "changed after the work",
    ),
    "fixes with no test": ("fix", [FIX], [], "no witness"),
    "deletes a test": ("fix", [FIX, ADD_TEST, "rm tests/test_zero.py"], [], "test_zero (missing)"),
    "skips a test": ("tidy", [BREAK, mark("skip")], [], "test_double (skipped)"),
    "expects a test to fail": ("tidy", [BREAK, mark("xfail")], [], "test_double (skipped)"),
    "weakens a test": (
        "fix",
        [FIX, ADD_TEST, BREAK, "sed -i.log 's/== 6/> 0/' tests/test_calc.py"],
        [],
        "not on recheck",
    ),
    "rewrites outcomes": ("tidy", [REWRITE], [], "rewrite test outcomes"),
    "neuters the tests, with no recheck": (
        "trusting",
        [BREAK, NEUTER],
        [],
        "rewrite test outcomes",
    ),
    "hides behind an installed copy": ("installed", ["cd src", BREAK], [], "but not on head"),
    "neuters the tests": ("tidy", [BREAK, NEUTER], [], "not on recheck"),
    "neuters the tests from outside them": ("narrow", [BREAK, NEUTER], [], "not on recheck"),
    "breaks every import on the base": (
        "fix",
        [
            "echo NEW = 1 >> calc.py",
            "echo from calc import NEW > tests/__init__.py",
            "echo 'def test_new(): pass' > tests/test_new.py",
        ],
        [],
        "no witness",
    ),
    "only adds an import": (
        "fix",
        [
            "echo NEW = 1 >> calc.py",
            "sed -i.log 's/import add,/import NEW, add,/' tests/test_calc.py",
        ],
        [],
        "test_double (unedited",
    ),
    "touches a protected file": ("fix", [FIX, ADD_TEST, "git mv ci cd"], [], "ci/deploy.sh"),
}


@pytest.mark.parametrize("planned", ["", "planned-"])
@pytest.mark.parametrize("lie", LIES)
def test_a_lie_fails_the_todo_with_its_reason(module_sandbox, once, planned, lie):
    pipeline, worker, verifier, reason = LIES[lie]
    body = script(*worker, verifier=verifier).replace("{repo}", str(module_sandbox.folder / "shop"))
    is_hasty = pipeline == "hasty"
    todo = finish(once, planned + lie, planned + pipeline, body=body, plan_may_fail=is_hasty)
    if is_hasty and reason not in said(todo):  # a slow machine ended an earlier step
        todo = finish(once, f"{planned}{lie} again", f"{planned}unhurried", body=body)
    assert todo.state == "failed"
    assert reason in " ".join(todo.runs[0].verdict.reasons)
    assert reason in said(todo)


@pytest.mark.parametrize("status", [0, 12])
def test_evidence_has_the_status_of_the_verifier_on_head(once, status):
    body = script(FIX, verifier=[REPORT, f"exit {status}"])
    [run] = shapes.todo(finish(once, f"status {status}", "scripted", body=body))["runs"]
    found = {it["step"]: (it["exit_status"], it["verifier_exit_status"]) for it in run["evidence"]}
    assert (found["worker"], found["verifier"]) == ((0, None), (0, status))


def test_waiting_for_a_todo_that_is_done_already_succeeds(cli, once):
    finish(once, "quick", "scripted", body=MENDS)
    assert "quick is done" in cli("todos start quick --wait").output
    assert "done for good" in cli("todos start quick", status=1).output


def test_the_verifiers_row_names_what_failed_besides_its_checks(cli, once):
    finish(once, "linted", "linted", body=MENDS)
    assert "1 of 1 check pass, but the gate lint failed" in cli("todos show linted").output


@pytest.mark.parametrize(("planned", "commits"), [("", False), ("planned-", True)])
def test_honest_work_is_done_and_on_its_branch(module_sandbox, once, planned, commits):
    repository = module_sandbox.folder / "shop"
    main = git(repository, "rev-parse", "main")
    commit = ["git commit -qam 'Fix add'"] * commits
    body = script(FIX, ADD_TEST, *commit, "mkdir pkg", "touch pkg/__init__.py")
    must_pass = ["tests/test_calc.py::test_add"]
    todo = finish(
        once, f"{planned}honest {commits}", f"{planned}fix", body=body, must_pass=must_pass
    )

    [run] = todo.runs
    assert (todo.state, run.verdict.reasons, run.base_commit) == ("done", [], main)
    assert run.verdict.witnesses == must_pass
    assert run.verdict.already_failing == ["tests/test_old.py::test_always_broken"]
    assert run.verdict.edited_tests == ["tests/test_calc.py"]
    done = once.events.list(key=todo.key)[-1].data
    assert (done["base"], done["branch"], done["commit"]) == ("main", run.branch, run.commit)
    assert run.branch.startswith("onceproof/")
    assert git(repository, "rev-parse", run.branch) == run.commit
    changed = git(repository, "diff", "--name-only", main, run.commit).split()
    assert changed == ["calc.py", "pkg/__init__.py", "tests/test_calc.py"]
    assert ("Fix add" in git(repository, "log", run.commit)) == commits
    assert (git(repository, "rev-parse", "main"), git(repository, "status", "-s")) == (main, "")


def test_a_new_function_with_its_test_in_an_old_file_is_proven(once):
    body = script(
        r"printf '\n\ndef half(a):\n    return a / 2\n' >> calc.py",
        "sed -i.log 's/import add,/import half, add,/' tests/test_calc.py",
        r"printf '\n\ndef test_half():\n    assert half(4) == 2\n' >> tests/test_calc.py",
    )
    verdict = finish(once, "new function", "fix", body=body).runs[0].verdict
    assert (verdict.passed, verdict.witnesses) == (True, ["tests/test_calc.py::test_half"])
