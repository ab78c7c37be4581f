import sys
from types import SimpleNamespace

import pytest

from onceproof.jobs.base.redaction import Redactor
from onceproof.jobs.pipelines.python_runner import PythonRunner
from onceproof.jobs.pipelines.storage import dump_findings

ORDER = SimpleNamespace(assignment=None)
PLAN = "Call connect(password=pw) with Bearer authentication"


def careless(*_):
    print("password:", "hunter22")
    sys.stderr.write("redis://:hunt")
    sys.stderr.write("er22@cache")
    return PLAN


@pytest.mark.parametrize(("step", "more"), [("plan", []), ("work", ["worker"]), ("verify", [[]])])
def test_what_a_step_prints_is_redacted(capsys, step, more):
    streams = sys.stdout, sys.stderr
    getattr(PythonRunner([careless], careless, careless), step)(ORDER, *more)
    assert tuple(capsys.readouterr()) == ("password: [redacted]\n", "redis://:[redacted]@cache")
    assert (sys.stdout, sys.stderr) == streams


def test_a_plan_is_stored_with_its_prose_and_code():
    findings = PythonRunner([careless], careless, careless).plan(ORDER)
    assert PLAN in dump_findings(findings, Redactor())
