"""The sandbox from end to end: the README's four lines, and a host that forbids it."""

import json
import os

from support.hosts import FORBIDDEN, write
from support.programs import needs
from support.repositories import ADD_TEST, FIX, git, make_repository, script, serve
from support.todos import finish, said

FOUR_LINES = """
[pipelines.fix]
repo = "shop"
base = "main"
worker = ["my-agent", "{task_file}"]
verifier = ["python", "-m", "pytest", "--junitxml={report}"]
"""
PRINT_THE_REPOSITORY_SCENES = """
from onceproof.tasks.cli.entry import main
from onceproof.tasks.demo import tour

def play(stage, narrator):
    from onceproof.tasks.demo import proof_scenes, shop
    shop.once.migrate()
    stage.start_worker()
    proof_scenes._show_repository(stage, narrator)

tour._play = play
main(["demo"])
"""


def with_program(sandbox, name, text):
    folder = write(sandbox.folder / "programs" / name, text, 0o755).parent
    sandbox.env["PATH"] = os.pathsep.join([str(folder), sandbox.environment()["PATH"]])


@needs("bwrap")
def test_four_lines_are_enough_and_the_apps_password_is_neither_read_nor_pushed(sandbox):
    repository = make_repository(sandbox.folder / "shop")
    with_program(sandbox, "my-agent", '#!/bin/sh\nsed -n "s/^worker: //p" "$1" | sh -e')
    write(sandbox.folder / ".onceproof/local/env", sandbox.database_url)
    sandbox.env["ONCEPROOF_PIPELINE_FILE"] = write(sandbox.folder / "onceproof.toml", FOUR_LINES)
    once = sandbox.load("apps.repairs").once
    sandbox.worker("apps.repairs")
    blind = "if grep -ls postgresql: ../../../local/env /proc/*/environ; then exit 9; fi"
    todo = finish(once, "honest", "fix", body=script(blind, FIX, ADD_TEST))
    assert todo.state == "done", said(todo)

    # The shell puts it together, as if the worker had learnt it some other way.
    password = sandbox.redis_server.password
    leaky = finish(once, "leaky", "fix", body=script(f"echo {password[:9]}''{password[9:]} > url"))
    assert "one of Onceproof's passwords in url. Nothing was pushed" in said(leaky)
    assert not git(repository, "branch", "--list", f"onceproof/{leaky.id}")


def test_where_it_is_forbidden_nothing_runs_and_doctor_gives_the_fix(sandbox):
    with_program(sandbox, "bwrap", FORBIDDEN)
    once = serve(sandbox, bare={"sandbox": False})
    with (sandbox.folder / "onceproof.toml").open("a") as file:
        file.write(FOUR_LINES)
    report = json.loads(sandbox.run("onceproof", "doctor", "--timeout=0.1", "--json").stdout)
    *bare, fix = (each for each in report["checks"] if each["check"] == "sandbox")
    assert ({each["level"] for each in bare}, fix["level"]) == ({"note"}, "problem")
    assert "No permissions" in fix["message"]
    assert "user namespaces" in fix["fix"]

    sandbox.worker("apps.repairs")
    assert sandbox.run(
        "onceproof", "todos", "add", "Fix", "--pipeline=fix", "--key=k", "--wait"
    ).returncode
    todo = once.todos.get("k")
    assert [each.step for each in todo.runs[0].evidence] == ["prepare"]
    assert fix["fix"] in said(todo)


def test_where_it_is_forbidden_the_demo_runs_without_it_and_says_so(sandbox):
    with_program(sandbox, "bwrap", FORBIDDEN)
    done = sandbox.run("python", "-c", PRINT_THE_REPOSITORY_SCENES)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "run without a sandbox" in done.stdout
    assert "the todo: done" in done.stdout
