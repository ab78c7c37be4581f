import json
import os
import subprocess
import sys
from pathlib import Path

from celery import Celery

from onceproof.tasks.cli.unguarded import exposures

TESTS = Path(__file__).parents[2]


def test_lint_needs_no_server_and_fails_on_each_way_to_run_twice():
    bare = {"PATH": os.environ["PATH"], "PYTHONPATH": str(TESTS)}
    command = [sys.executable, "-m", "celery", "-A", "apps.careless", "onceproof", "lint", "--json"]
    done = subprocess.run(command, env=bare, cwd=TESTS, capture_output=True, check=False)
    report = json.loads(done.stdout)
    source = (TESTS / "apps" / "careless.py").read_text().splitlines()
    bad = {line[4:].partition("(")[0] for line in source if line.startswith("def bad_")}

    assert done.returncode == 1
    assert {each["task"].removeprefix("apps.careless.") for each in report["findings"]} == bad
    assert [each["reason"] for each in report["excused"]] == ["It only reads."]
    assert (report["tasks"], report["guarded"]) == (len(bad) + 3, 1)
    for finding in report["findings"]:
        assert finding["file"] == "apps/careless.py"
        assert finding["task"].rpartition(".")[2] in source[finding["line"]]


def test_late_acknowledgement_for_the_whole_app_counts():
    app = Celery("late", set_as_current=False)
    app.conf.task_acks_late = True

    def body(): ...

    app.task(name="inherits", shared=False)(body)
    app.task(name="opts out", shared=False, acks_late=False)(body)
    own = {name: app.tasks[name] for name in ("inherits", "opts out", "celery.chord_unlock")}
    assert [each.task for each in exposures(own)[0]] == ["inherits"]
