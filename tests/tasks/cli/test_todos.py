import re

import pytest

from support.commands import Commands
from support.repositories import ADD_TEST, FIX, script, serve
from support.todos import await_review
from support.waiting import PATIENCE

COLOURED = r"printf '\033[31mred\033[0m\033]0;title\007 postgres://app:hunter22@db\n'"


@pytest.fixture(scope="module")
def once(module_sandbox):
    once = serve(module_sandbox, fix={})
    module_sandbox.worker("apps.repairs", pool="threads", concurrency=2)
    return once


@pytest.fixture(scope="module")
def run(once, module_sandbox):
    return Commands(module_sandbox.load("apps.repairs"))


def test_without_an_app_wait_shows_each_step_and_ends_with_verdict_and_branch(
    once, run, module_sandbox
):
    done = module_sandbox.run(
        *[
            "onceproof",
            "todos",
            "add",
            "Repair",
            "--pipeline",
            "fix",
            "--key",
            "good",
            "--wait",
            "--body-file",
            "-",
        ],
        input=script(FIX, ADD_TEST, COLOURED),
        env={"ONCEPROOF_PIPELINE_FILE": None},
    )
    assert done.returncode == 0, done.stderr
    passed = re.findall(r"^  (\w+) +passed", done.stdout, re.MULTILINE)
    assert passed == ["validator"]
    # One test fails before and after the work.
    finished = re.findall(r"^  (\w+) +finished", done.stdout, re.MULTILINE)
    assert sorted(finished) == ["baseline", "prepare", "verifier", "worker"]
    [last] = once.todos.get("good").runs
    ending = done.stdout.partition("good is done")[2]
    assert all(text in ending for text in (*last.verdict.checked, last.branch, last.commit))

    assert "+    return a + b" in run("todos show Repair --diff").stdout
    [shown] = run.json("todos show good")["runs"]
    assert (shown["verdict"]["passed"], shown["commit"]) == (True, last.commit)
    logs = run("todos logs good --step worker --follow").stdout_bytes.decode()
    assert "red\\x1b]0;title\\x07 postgres://app:[redacted]@db" in logs
    assert "done already" in run("todos cancel good", status=1).stderr


def test_empty_work_ends_with_status_1_the_reason_and_the_follow_up(once, run):
    add = [
        "todos",
        "add",
        "Pretend",
        "--pipeline",
        "fix",
        "--key",
        "idle",
        "--body",
        script("true"),
    ]
    ending = run(*add, "--wait", status=1).stdout
    todo = once.todos.get("idle")
    assert todo.runs[0].verdict.reasons[0] in ending
    assert f"todos start {todo.follow_up} --wait" in ending
    assert "was added before" in run(*add).stdout
    assert todo.follow_up in run("todos start idle", status=1).stderr
    assert [each["key"] for each in run.json("todos list --state open")] == [todo.follow_up]
    assert run.json("todos", "start", todo.follow_up, "--wait", status=1)["state"] == "failed"


def test_wait_shows_each_plan_and_goes_on_after_the_decision(once, run):
    once.todos.add("Plan", pipeline="planned-fix", key="planned", body=script(FIX))
    await_review(once, "planned")
    waited = run("todos start planned --wait --timeout 0", status=1)
    assert "| Change the sign in add" in waited.stdout
    assert "goes on" in waited.stderr

    run("reviews revise planned --version 1 --feedback 'Add a test'")
    await_review(once, "planned", 2)
    assert "superseded" in run("reviews approve planned --version 1", status=1).stderr
    run("reviews deny planned --version 2")
    assert "planned is denied" in run("todos show planned").stdout


def test_title_of_two_todos_is_refused_with_both(once, run):
    for key in ("twin-1", "twin-2"):
        add = f"todos add Twin --pipeline planned-fix --key {key} --param a=b=c".split()
        run(*add, "--params", '{"n": 1}', "--body", script(FIX))
    assert "twin-2, twin-1" in run("todos cancel Twin", status=1).stderr
    cancelled = run.json("todos cancel twin-1 --by on-call")
    assert (cancelled["state"], cancelled["params"]) == ("cancelled", {"n": 1, "a": "b=c"})
    assert once.todos.get("twin-2").state != "cancelled"


def test_pipeline_must_be_named_and_known(run):
    assert "fix, planned-fix" in run("todos add Vague", status=2).stderr
    assert "did you mean 'fix'" in run("todos add Typo --pipeline fox", status=1).stderr


def test_prune_takes_text_and_leaves_commits_and_unfinished_todos(once, run):
    once.todos.add("Old", pipeline="fix", key="old", body=script("echo tried"))
    before = once.todos.wait("old", PATIENCE)
    once.todos.add("Live", pipeline="planned-fix", key="live", body=script(FIX))
    await_review(once, "live")
    steps, live = once._runtime.pipelines.inspection.steps, once.events.list(key="live")
    old_steps = steps(before.runs[0].id)
    assert "tried" in run("todos logs old").stdout

    run("prune --older-than 0s --drop-keys --yes")

    assert run.json("todos logs old") == []
    assert once.events.list(key="old") == []
    [erased] = once.todos.get("old").runs
    assert (erased.base_commit, erased.commit) == (
        before.runs[0].base_commit,
        before.runs[0].commit,
    )
    assert [step.state for step in steps(erased.id)] == [step.state for step in old_steps]
    assert "tried" not in run("todos show old --diff --json").stdout
    assert once.events.list(key="live")[: len(live)] == live
    assert "Change the sign" in run("todos logs live").stdout
    assert "evidence" in run("ops", "forget", old_steps[0].key, status=1).stderr
