import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from onceproof.jobs.base.redaction import Redactor
from onceproof.jobs.pipelines.python_runner import PythonRunner
from onceproof.jobs.pipelines.storage import dump_findings
from support.waiting import eventually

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


def work(function, folder):
    """With this process's output and error in two files."""
    files, originals = [folder / "out", folder / "err"], [os.dup(1), os.dup(2)]
    try:
        for descriptor, path in enumerate(files, 1):
            with path.open("ab") as file:
                os.dup2(file.fileno(), descriptor)
        PythonRunner([function], careless, careless).work(ORDER, "worker")
        assert os.path.samestat(os.fstat(1), files[0].stat())
    finally:
        for descriptor, original in enumerate(originals, 1):
            os.dup2(original, descriptor)
            os.close(original)
    return files


def test_what_its_subprocesses_print_is_redacted_and_nothing_else_changes(tmp_path):
    def shelling_out(_):
        script = r"printf password=hunt; printf 'er22\n\377'; echo redis://:hunter22@cache >&2"
        subprocess.run(["sh", "-c", script], check=True)
        os.write(1, b"." * 200_000 + b" secret=hunter22 end")

    out, err = work(shelling_out, tmp_path)
    eventually(lambda: out.read_bytes().endswith(b"end") and err.read_bytes(), "the output")
    dots = b"." * 200_000
    assert out.read_bytes() == b"password=[redacted]\n\xff" + dots + b" secret=[redacted] end"
    assert err.read_text() == "redis://:[redacted]@cache\n"


def test_a_subprocess_that_outlives_its_step_holds_nothing_up_and_is_still_redacted(tmp_path):
    started = []
    out, _ = work(
        lambda _: started.append(subprocess.Popen("cat", stdin=subprocess.PIPE)), tmp_path
    )
    started[0].communicate(b"password=hunter22\n")
    assert eventually(out.read_text, "its output") == "password=[redacted]\n"


def test_a_plan_is_stored_with_its_prose_and_code():
    findings = PythonRunner([careless], careless, careless).plan(ORDER)
    assert PLAN in dump_findings(findings, Redactor())
