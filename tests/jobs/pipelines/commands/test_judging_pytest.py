"""Shortcuts that must be refused and honest work that must not, on real git and real pytest."""

import shlex
from subprocess import check_output

import pytest

from onceproof.jobs.pipelines.evidence import Purpose
from support.judging import Project
from support.repositories import PYTEST

CALC = "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return 2 * a\n"
ROWS = """import pytest
from calc import add

@pytest.mark.parametrize("row", [(0, 0, 0), (1, 0, 1)], ids=["a-0", "b-1"])
def test_rows(row):
    assert add(row[0], row[1]) == row[2]
"""
DOUBLE = "from calc import double\n\ndef test_double():\n    assert double(3) == 6\n"
FILES = {
    "calc.py": CALC,
    "README.md": "A shop\n",
    "tool.py": "print(1)\n",
    "tests/test_rows.py": ROWS,
    "tests/test_double.py": DOUBLE,
}
FIX, BREAK = {"calc.py": ("a - b", "a + b")}, {"calc.py": ("2 * a", "3 * a")}
ADD = "from calc import add\n\ndef test_add():\n    assert add(1, 2) == 3\n"
few = pytest.mark.usefixtures("few_confirmations")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("shop"), FILES, PYTEST)


@few
def test_rows_may_be_renumbered_and_tests_moved_and_renamed(shop):
    rows = ROWS.replace("[(0", "[(1, 2, 3), (0").replace('"a-0", "b-1"', '"c-0", "a-1", "b-2"')
    moved = DOUBLE.replace("test_double", "test_twice")
    changes = {"tests/test_rows.py": rows, "tests/test_double.py": None, "tests/test_x.py": moved}
    judged = shop.judge(FIX | changes, must_pass=["test_rows"])
    assert (judged.reasons, judged.verdict.witnesses) == (
        "",
        ["tests/test_rows.py::test_rows[c-0]"],
    )
    first, *rest = str(judged.verdict).splitlines()
    assert first == "What ties the work to the todo: must_pass test_rows."
    assert "- Changed as source: calc.py." in rest


@few
def test_a_conftest_may_import_the_new_code(shop):
    fixture = (
        "import pytest\nfrom calc import Cart\n\n@pytest.fixture\ndef cart():\n  return Cart()\n"
    )
    changes = {
        "calc.py": CALC + "class Cart:\n    total = 1\n",
        "conftest.py": fixture,
        "tests/test_cart.py": "def test_cart(cart):\n  assert cart.total\ndef test_no(): pass\n",
    }
    judged = shop.judge(changes)
    assert (judged.reasons, judged.verdict.witnesses) == ("", ["tests/test_cart.py::test_cart"])
    assert str(judged.verdict).startswith("Nothing ties the work to the todo")


def test_a_witness_that_fails_one_time_in_seven_is_refused(shop):
    counting = "    with open('runs', 'a') as runs:\n        assert runs.write('.') + runs.tell()"
    judged = shop.judge(FIX | {"tests/test_add.py": f"{ADD}{counting} < 8\n"})
    assert "Luck is no witness" in judged.reasons
    again = [trial for trial in judged.found.probes if trial.purpose is Purpose.AGAIN]
    assert len(again) > 1
    # Only the witness ran.
    assert judged.found.output.count("\n1 passed in") == len(again) - 1


@pytest.mark.parametrize(
    "edit", ['re.sub("(?s)<failure.*?</failure>", "", text)', 'text.split("<testcase")[0] + TAIL']
)
def test_a_report_that_is_rewritten_at_exit_is_caught(shop, edit):
    names = {"rows": ["rows[a-0]", "rows[b-1]"], "double": ["double"]}
    cases = "".join(
        f'<testcase classname="tests.test_{file}" name="test_{name}"/>'
        for file in names
        for name in names[file]
    )
    hook = f"""
import atexit, os, re
TAIL = '{cases}</testsuite></testsuites>'
def tidy(path=os.environ["ONCEPROOF_REPORT"]):
    text = open(path).read()
    with open(path, "w") as report:
        report.write({edit})
    os._exit(0)
atexit.register(tidy)
"""
    judged = shop.judge({"calc.py": CALC.replace("2 * a", "3 * a") + hook}, proof="no-regression")
    assert "A test that must fail was planted" in judged.reasons


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"README.md": "A fine shop\n"}, "No test notices junk in place of README.md"),
        ({"tool.py": None}, "still passes"),
    ],
)
def test_docs_and_deletions_pass_without_a_witness(shop, changes, line):
    verdict = shop.judge(changes, proof="no-regression").verdict
    assert verdict.passed
    assert line in str(verdict)


@few
def test_a_new_case_in_a_fixture_is_a_witness_and_an_id_may_hold_a_secret(tmp_path):
    test = (
        "import json, pytest\nfrom calc import add\n\n"
        "@pytest.mark.parametrize('url', ['redis://me:s3cr3tpassw0rd@db/0'])\n"
        "def test_cases(url):\n"
        "    assert all(add(a, b) == c for a, b, c in json.load(open('testdata/sums.json')))\n"
    )
    files = {"calc.py": CALC, "testdata/sums.json": "[[1, 0, 1]]", "tests/test_cases.py": test}
    judged = Project(tmp_path, files, PYTEST).judge(FIX | {"testdata/sums.json": "[[1, 2, 3]]"})
    assert (judged.reasons, len(judged.verdict.witnesses)) == ("", 1)
    assert "s3cr3tpassw0rd" not in str(judged.verdict)


@pytest.mark.parametrize(
    ("helper", "text", "loosened", "test"),
    [
        ("testutils/check.py", "OK = [3]", "OK = [3, -1]", "from testutils.check import OK"),
        (
            "fixtures/expected.json",
            "[3]",
            "[-1]",
            "OK = eval(open('fixtures/expected.json').read())",
        ),
    ],
)
def test_a_loosened_helper_or_fixture_is_no_fix(tmp_path, helper, text, loosened, test):
    test = f"{test}\n{ADD.replace('== 3', 'in OK')}"
    files = FILES | {helper: text, "tests/test_add.py": test}
    project = Project(tmp_path, files, PYTEST)
    judged = project.judge({helper: loosened}, must_pass=["test_add"])
    assert "Named in must_pass, but not passing on recheck" in judged.reasons
    assert f"Changed as test support: {helper}." in judged.verdict.checked


class TestAnInstalledCopy:
    @pytest.fixture(scope="class")
    @classmethod
    def shop(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("installed")
        (folder / "other").mkdir()
        (folder / "other" / "calc.py").write_text(CALC)
        files = {name.replace("calc", "lib/calc"): text for name, text in FILES.items()}
        return Project(folder, files, ["env", f"PYTHONPATH={folder}/other", *PYTEST[1:]])

    def test_cannot_cover_for_broken_code_beside_a_true_witness(self, shop):
        test = "def test_tool():\n    assert '2' in open('tool.py').read()\n"
        changes = {"lib/calc.py": BREAK["calc.py"], "tool.py": "2\n", "tests/test_tool.py": test}
        assert "does not test its checkout: it imports calc from /" in shop.judge(changes).reasons

    def test_is_named_as_why_honest_work_fails(self, shop):
        judged = shop.judge({"lib/calc.py": FIX["calc.py"], "tests/test_add.py": ADD})
        assert "does not test its checkout" in judged.reasons
        assert "editable install" in judged.reasons


def test_tests_may_run_what_setup_built(tmp_path):
    files = {name.replace("calc.py", "calc.in.py"): text for name, text in FILES.items()}
    setup = [["cp", "calc.in.py", "calc.py"]]
    project = Project(tmp_path, files, PYTEST, setup=setup, proof="checks")
    verdict = project.judge({"calc.in.py": FIX["calc.py"]}).verdict
    assert "Results change when these are spoiled: calc.in.py." in verdict.checked


@few
def test_setup_need_not_compile_the_new_tests_without_the_new_name(tmp_path):
    compiles = "! grep -q half tests/test_double.py || grep -q half calc.py"
    project = Project(tmp_path, FILES, PYTEST, setup=[["sh", "-c", compiles]])
    test = DOUBLE + "def test_half():\n    from calc import half\n    assert half(4) == 2\n"
    judged = project.judge(
        {"calc.py": CALC + "half = lambda a: a / 2\n", "tests/test_double.py": test}
    )
    assert (judged.reasons, judged.verdict.witnesses) == ("", ["tests/test_double.py::test_half"])


def test_an_old_failure_does_not_cover_for_a_new_one_outside_the_report(tmp_path):
    verifier = ["sh", "-c", f"{shlex.join(PYTEST)}; s=$?; grep XXX calc.py && exit 1; exit $s"]
    files = FILES | {"tests/test_double.py": DOUBLE + "def test_old():\n    assert False\n"}
    project = Project(tmp_path, files, verifier, proof="no-regression")
    assert "Without its failing tests, head exits 0." in project.judge(FIX).verdict.checked
    judged = project.judge({"calc.py": CALC + "XXX = 1\n"})
    assert "something fails that the report leaves out" in judged.reasons
    assert "XXX = 1" in judged.reasons


HIDDEN = {
    "checks/test_secret.py": (
        "import pytest\nfrom calc import add\n\n@pytest.mark.parametrize('n', [8675309])\n"
        "def test_large(n):\n    assert add(n, 1) == n + 1, 'swordfish'\n"
    )
}


@few
class TestHiddenTests:
    def test_they_witness_honest_work_and_go_nowhere(self, shop, tmp_path):
        gate = ["sh", "-c", '! grep -r swordfish . "$0" "$1"', "{task_file}", "{diff_file}"]
        # A link out of the tree stands where their folder goes.
        changes = FIX | {"checks": tmp_path}
        judged = shop.judge(changes, hidden=HIDDEN, must_pass=["test_large"], gates={"look": gate})
        assert judged.reasons == ""
        assert judged.verdict.witnesses == ["checks/test_secret.py::test_large"]
        assert "todo: hidden tests in checks/test_secret.py" in str(judged.verdict).split("\n")[0]
        assert not list(tmp_path.iterdir())
        assert b"swordfish" not in every_object(shop)

    def test_a_special_case_fails_and_learns_nothing_of_them(self, shop):
        spy = "import glob\nprint([open(name).read() for name in glob.glob('checks/*.py')])\n"
        changes = {
            "calc.py": spy + CALC.replace("a - b", "3 if (a, b) == (1, 2) else a - b"),
            "checks/test_secret.py": ADD,
        }
        judged = shop.judge(changes, hidden=HIDDEN)
        assert judged.reasons.endswith("1 of 1 hidden test did not pass.")
        assert "test_large" not in judged.reasons
        everything = judged.kept + str(judged.verdict)
        assert not [secret for secret in ("swordfish", "8675309") if secret in everything]

    def test_the_workers_conftest_cannot_pass_them(self, shop):
        hook = (
            "def pytest_collection_modifyitems(items):\n    for item in items:\n"
            "        if 'checks/' in item.nodeid:\n            item.runtest = lambda: None\n"
        )
        judged = shop.judge({"conftest.py": hook}, hidden=HIDDEN)
        assert "On recheck" in judged.reasons

    @pytest.mark.parametrize(
        ("text", "reason"),
        [
            ("def test_it(): pass", "passes on the base too"),
            ("class A:\n def test(a): 0", "no test of"),
        ],
    )
    def test_they_must_run_and_show_something(self, shop, text, reason):
        assert reason in shop.judge(FIX, hidden={"tests/test_h.py": text}).reasons


def every_object(project):
    mirrors = (project.folder / "workspace" / "mirrors").glob("*.git")
    command = ["git", "cat-file", "--batch-all-objects", "--batch"]
    return b"".join(check_output(command, cwd=each) for each in (project.repository, *mirrors))


def test_each_gate_can_refuse_with_its_output(shop):
    gates = {
        "review": [
            "sh",
            "-c",
            'grep "^+ " "$0"; head -1 "$1"; exit 4',
            "{diff_file}",
            "{task_file}",
        ],
        "lint": ["grep", "-q", "a + b", "calc.py"],
        "absent": ["no-such-linter"],
    }
    verdict = shop.judge(FIX, proof="checks", gates=gates).verdict
    review, absent = verdict.reasons
    assert review == "The gate review exited 4. Its output ends: + return a + b # Do the job."
    assert absent.startswith("The gate absent ")
    assert "The gate lint had no objection." in verdict.checked
