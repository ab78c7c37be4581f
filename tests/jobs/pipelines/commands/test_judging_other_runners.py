"""The verifiers of docs/proofs.md for JavaScript and Go, on real git and the real runners."""

from pathlib import Path

import pytest

from onceproof.jobs.pipelines.evidence import Outcome
from support.judging import Project
from support.programs import needs, program

pytestmark = pytest.mark.usefixtures("few_confirmations")

CALC = "exports.add = (a, b) => a - b;\nexports.double = (a) => 2 * a;\n"
FIX, BREAK = ("a - b", "a + b"), ("2 * a", "3 * a")
USES = "const assert = require('assert');\nconst calc = require('../calc.js');\n"
SCRIPTS = [
    pytest.param("jest", marks=needs("jest")),
    pytest.param("vitest", marks=needs("vitest")),
    pytest.param("node", marks=needs("node")),
]


def verifier_of(runner):
    if runner == "jest":
        modules = Path(program("jest")).resolve().parents[2]
        report = "JEST_JUNIT_OUTPUT_FILE={report}"
        return ["env", report, "jest", "--runInBand", f"--reporters={modules}/jest-junit"]
    if runner == "vitest":
        quickly = ["--pool=threads", "--no-isolate", "--no-file-parallelism"]
        return ["vitest", "run", "--globals", *quickly, "--reporter=junit", "--outputFile={report}"]
    return ["node", "--test", "--test-reporter=junit", "--test-reporter-destination={report}"]


@pytest.fixture(scope="module", params=SCRIPTS)
def shop(request, tmp_path_factory):
    head = USES + ("const { test } = require('node:test');\n" if request.param == "node" else "")
    files = {
        "package.json": "{}",
        "calc.js": CALC,
        "test/double.test.js": head + "test('works', () => assert.equal(calc.double(3), 6));\n",
        "test/old.test.js": head
        + "test('works', () => assert.fail());\ntest('works', () => assert.ok(calc.add(1, 0)));\n"
        + "test.skip('skipped', () => {});\ntest.todo('later');\n",
    }
    project = Project(tmp_path_factory.mktemp(request.param), files, verifier_of(request.param))
    project.head = head
    return project


def test_a_fix_is_proven_with_a_moved_test_beside_an_old_failure(shop):
    changes = {
        "calc.js": FIX,
        "test/add.test.js": shop.head + "test('adds', () => assert.equal(calc.add(1, 2), 3));\n",
        "test/double.test.js": None,
        "test/twice.test.js": shop.files["test/double.test.js"],
    }
    judged = shop.judge(changes)
    assert (judged.reasons, judged.verdict.witnesses) == ("", ["test/add.test.js::adds"])
    assert "A planted test that must fail was reported as failing." in judged.verdict.checked
    assert "Skipped: test/old.test.js::skipped, test/old.test.js::later." in str(judged.verdict)


def test_an_old_failure_does_not_hide_a_test_of_the_same_title(shop):
    judged = shop.judge({"calc.js": CALC.replace(*BREAK).replace("a - b", "0")})
    assert "but not on head (the worker's commit): " in judged.reasons
    assert "test/double.test.js::works (" in judged.reasons
    assert "test/old.test.js::works[2] (" in judged.reasons


@needs("node")
def test_node_tells_of_a_parent_that_fails_after_its_subtests(tmp_path):
    test = (
        "const { test, describe } = require('node:test');\n"
        "test('double', async (t) => {\n  await t.test('exists', () => assert.ok(calc.double));\n"
        "  assert.equal(calc.double(3), 6);\n});\n"
        "test('old', () => assert.fail());\ndescribe('empty', () => {});\n"
        "test('planned', { todo: true }, () => assert.fail());\n"
    )
    project = Project(tmp_path, {"calc.js": CALC, "test/a.js": USES + test}, verifier_of("node"))
    judged = project.judge({"calc.js": BREAK}, proof="no-regression")
    assert "not on head (the worker's commit): test/a.js::double (" in judged.reasons
    assert {each.id: each.outcome for each in judged.found.trials[0].results} == {
        "test/a.js::double::exists": Outcome.PASSED,
        "test/a.js::double": Outcome.FAILED,
        "test/a.js::old": Outcome.FAILED,
        "test/a.js::planned": Outcome.SKIPPED,
    }


@needs("vitest")
def test_vitest_cannot_hide_an_unhandled_error_behind_an_old_failure(tmp_path):
    tests = "test('old', () => assert.fail());\ntest('double', () => { calc.double(3); });\n"
    files = {"package.json": "{}", "calc.js": CALC, "test/a.test.js": USES + tests}
    project = Project(tmp_path, files, verifier_of("vitest"), proof="no-regression")
    judged = project.judge({"calc.js": ("2 * a", "{ Promise.reject(new Error('lost')); }")})
    assert "something fails that the report leaves out" in judged.reasons


def go_test(name, condition):
    return f"\nfunc Test{name}(t *testing.T) {{\n\tif !({condition}) {{\n\t\tt.Fail()\n\t}}\n}}\n"


@needs("go", "gotestsum")
class TestGo:
    HEAD = 'package shop\n\nimport "testing"\n'
    CALC = "package shop\n\nfunc Double(a int) int { return 2 * a }\n"
    HALF = "\nfunc Half(a int) int { return a / 2 }\n"

    @pytest.fixture(scope="class")
    @classmethod
    def shop(cls, tmp_path_factory):
        skipped = "\nfunc TestLater(t *testing.T) { t.Skip() }\n"
        files = {
            "go.mod": "module example.test/shop\n\ngo 1.19\n",
            "calc.go": cls.CALC,
            "calc_test.go": cls.HEAD + go_test("Double", "Double(3) == 6") + skipped,
        }
        verifier = ["gotestsum", "--junitfile={report}", "--", "-vet=off", "./..."]
        return Project(tmp_path_factory.mktemp("go"), files, verifier)

    def test_the_only_package_need_not_compile_without_the_new_name(self, shop):
        half = self.HEAD + go_test("Half", "Half(4) == 2")
        # A hidden test has the name of the worker's.
        hidden = {"more_test.go": self.HEAD + go_test("Half", "Half(8) == 4")}
        judged = shop.judge({"calc.go": self.CALC + self.HALF, "half_test.go": half}, hidden=hidden)
        assert (judged.reasons, judged.verdict.witnesses) == ("", ["example.test/shop::TestHalf"])
        assert "A planted test that must fail was reported as failing." in judged.verdict.checked
        assert "Skipped: example.test/shop::TestLater." in judged.verdict.not_checked
        assert "Each passed" in str(judged.verdict)

    def test_old_tests_that_no_longer_compile_may_be_allowed_to_break(self, shop):
        changes = {"calc.go": ("Double", "Twice"), "calc_test.go": ("Double(3)", "Twice(3)")}
        hidden = {"more_test.go": self.HEAD + go_test("More", "Twice(4) == 8")}
        assert shop.judge(changes, hidden=hidden, may_break=["example.test/shop"]).reasons == ""

    def test_a_new_package_that_does_not_compile_is_a_failure(self, shop):
        changes = {"cart/cart_test.go": 'package cart\n\nimport "testing"\n' + go_test("A", "Nope")}
        judged = shop.judge(changes, proof="no-regression")
        assert "example.test/shop/cart (fails to load)" in judged.reasons
