"""A todo's page, and `todos show`, tell what its commands have really done."""

import json
import re

import pytest

from onceproof import InvalidCall
from support.flower import USER, Flower, words
from support.programs import needs
from support.repositories import ADD_TEST, BREAK, FIX, git, script, serve, shared
from support.todos import await_review, finish, said
from support.waiting import PATIENCE, eventually

in_browser = needs("chromium", "chromedriver")
# It obeys the file that the worker has left, so the base passes.
VERIFY = '[ ! -e verify.sh ] || exec sh verify.sh; grep -q "def add" calc.py && cp ci/ok.json "$0"'
VERIFIER = ["sh", "-c", VERIFY, "{report}"]
ONCE = {"max_runs": 1}


@pytest.fixture(scope="module")
def once(module_sandbox):
    folder = module_sandbox.folder
    quick = {"verifier": VERIFIER, "proof": "checks", **ONCE}
    once = serve(
        module_sandbox,
        fix=ONCE,
        quick=quick,
        landing={**quick, "land": True, "base": "trunk"},
        gated={**quick, "gates.lint": ["sh", "-c", "echo too long; exit 4"]},
        absent={**quick, "worker": [str(shared(module_sandbox) / "agent"), "{task_file}"]},
        unready={**quick, "setup": [["test", "!", "-e", "spoilt"]]},
        offline={**quick, "setup": [["sh", "-c", f"test ! -e {shared(module_sandbox)}/offline"]]},
    )
    report = {"checks": [{"name": "all is well", "passed": True}]}
    (folder / "shop/ci/ok.json").write_text(json.dumps(report))
    git(folder / "shop", "add", "--all")
    git(folder / "shop", "commit", "--quiet", "--message=Add a report")
    git(folder / "shop", "branch", "trunk")
    return once


@pytest.fixture(scope="module")
def flower(module_sandbox, once):
    flower = Flower(module_sandbox, app="apps.repairs")
    module_sandbox.worker("apps.repairs", pool="threads", concurrency=3)
    return flower.wait_ready()


def steps(once, key):
    run = once.todos.get(key).runs[-1]
    return {step.name: step for step in once._runtime.pipelines.inspection.steps(run.id)}


def branches(sandbox, todo):
    return git(sandbox.folder / "shop", "branch", "--list", f"onceproof/{todo.id}")


@in_browser
def test_running_command_is_followed_live_and_says_when_it_was_stopped(
    once, flower, browser, module_sandbox
):
    go = shared(module_sandbox) / "go"
    lines = (r"printf '\033[31mreading\033[0m\n'", f"until [ -e {go} ]; do sleep 0.1; done")
    once.todos.add("Slow", "quick", "slow", body=script(*lines, "seq 200", "sleep 600"))
    browser.open("/onceproof/todo", key="slow")
    browser.type("input[name=q]", "half a th")
    browser.shows(r"(?s)Output: worker\s+running for \d+ s.*\nreading\n", ".op-output")
    browser.click("#request summary")
    go.touch()
    browser.shows("199\n200", ".op-output")
    browser.photograph("live")
    [output] = browser.all(".op-output[id$=worker] pre")
    assert output.get_property("scrollTop") > 0
    assert browser.value("input[name=q]") == "half a th"
    assert not browser.all("#request[open]")

    step = steps(once, "slow")["worker"].key
    page = flower.get("/operation", key=step)
    assert ('value="cancel"' in page.text, "/todo?key=slow" in page.text) == (False, True)
    refused = module_sandbox.run("onceproof", "-A", "apps.repairs", "ops", "cancel", step, "--yes")
    assert (refused.returncode, "Cancel the todo" in refused.stderr) == (1, True)
    with pytest.raises(InvalidCall, match="Cancel the todo"):
        once.operations.cancel(step)

    browser.follow("button[value=cancel]")
    assert once.todos.get("slow").state == "running"
    browser.follow("#question button")
    browser.shows(r"worker\s+stopped after \d+ s", ".op-step")
    browser.photograph("stopped")
    assert "199\n200" in browser.text(".op-output")
    eventually(lambda: once.operations.get(step).state == "succeeded", "the step to end")
    assert steps(once, "slow")["worker"].state == "stopped"
    todo = once.todos.get("slow")
    assert (todo.runs[0].branch, branches(module_sandbox, todo)) == (None, "")
    assert "onceproof/" not in browser.text("#run")


def test_denied_todo_names_no_branch_and_a_review_has_its_todos_title(once, flower):
    once.todos.add("Rename the invoices", "planned-quick", "denied", body=script(FIX))
    await_review(once, "denied")
    assert all("Rename the invoices" in words(flower.get(path)) for path in ("", "/reviews"))
    assert "onceproof/" not in words(flower.get("/todo", key="denied"))
    once.reviews.deny("denied", 1, by="reviewer")
    assert once.todos.get("denied").runs[0].branch is None
    assert "onceproof/" not in words(flower.get("/todo", key="denied"))


def test_todo_that_is_cancelled_after_its_push_keeps_its_branch(once, flower, module_sandbox):
    once.todos.add("Pushed", "quick", "pushed", body=script("echo sleep 600 > verify.sh"))
    eventually(lambda: (it := steps(once, "pushed").get("verifier")) and it.state == "running")
    todo = once.todos.cancel("pushed")
    assert todo.runs[0].branch == branches(module_sandbox, todo) != ""
    assert todo.runs[0].branch in words(flower.get("/todo", key="pushed"))


@pytest.mark.parametrize(
    ("pipeline", "work", "state", "status", "told"),
    [
        ("fix", BREAK, "checks_failed", 1, "Exit status 1. 1 passed, 2 failed"),
        ("quick", "echo exit 3 > verify.sh", "failed", 3, "exited 3, and its report"),
        ("gated", FIX, "checks_failed", 0, "Gate lint exited 4. Its output ends: too long"),
        ("unready", "echo a new file > spoilt", "failed", None, "could not be set up"),
    ],
)
def test_verifier_that_did_not_pass_never_reads_as_if_it_had(
    once, flower, pipeline, work, state, status, told
):
    todo = finish(once, f"verifier:{pipeline}", pipeline, body=script(work))
    assert steps(once, todo.key)["verifier"].state == state
    page = flower.get("/todo", key=todo.key)
    assert re.search(r'op-step op-bad"[^>]*>\s*<strong>verifier', page.text)
    card = words(page).partition("Evidence: verifier")[2].partition("Evidence:")[0]
    assert (told in card, "Exit status 0" in card) == (True, status == 0)


def test_verdict_quotes_output_with_its_line_ends_and_without_its_colours(once, flower):
    output = r"printf 'Traceback:\n  line 7\n\033[1;31mKeyError\033[0m: 7\n'"
    todo = finish(once, "coloured", "quick", body=script(output, "exit 1"))
    quoted = "    Traceback:\n      line 7\n    KeyError: 7"
    assert quoted in todo.runs[0].verdict.reasons[0]
    page = flower.get("/todo", key="coloured").text
    assert quoted in page
    assert "x1b" not in page.replace(r"\033", "")


@pytest.mark.parametrize("pipeline", ["absent", "offline"])
def test_approved_plan_whose_agent_cannot_start_is_open_again(
    once, flower, module_sandbox, pipeline
):
    agent, offline = shared(module_sandbox) / "agent", shared(module_sandbox) / "offline"
    todo = once.todos.add("Fix", f"planned-{pipeline}", pipeline, body=script(FIX))
    await_review(once, pipeline)
    offline.touch()
    once.reviews.approve(pipeline, 1, by="reviewer")
    assert await_review(once, pipeline).reason in said(once.todos.get(pipeline))
    assert re.search("could not (start|be set up)", words(flower.get("/todo", key=pipeline)))
    assert branches(module_sandbox, todo) == ""
    offline.unlink()
    agent.write_text(f"#!/bin/sh\n{FIX}\n")
    agent.chmod(0o755)
    once.reviews.approve(pipeline, 1, by="reviewer")
    assert once.todos.wait(pipeline, PATIENCE).state == "done"


@in_browser
def test_large_lock_file_hides_no_other_change(once, browser):
    work = ("seq 5000 > a.lock", FIX, ADD_TEST, "git mv ci/deploy.sh 'ci/dé ploy.sh'")
    finish(once, "locked", "quick", body=script(*work))
    browser.open("/onceproof/todo", key="locked")
    browser.photograph("diff")
    assert re.match(
        r"a.lock\s+[a-z ,]*added, \+5,000 .0\ncalc.py\s+source, modified, \+1 .1",
        browser.text("#files"),
    )
    assert re.search(r"dé ploy.sh\n.*added, \+0", browser.text("#files"))
    shown = browser.text("#diff details[open]")
    assert ("+    return a + b" in shown, "a.lock" in shown) == (True, False)


@in_browser
def test_failed_todo_is_started_again_and_a_stale_page_cannot_cancel_that(once, flower, browser):
    todo = finish(once, "again", "quick", body=script("exit 1"))
    stale = flower.get("/todo", key=todo.follow_up).text
    version = re.search(r'name="version" value="(.*?)"', stale)[1]
    browser.open("/onceproof/todo", key="again")
    browser.follow("#follow-up button")
    assert once.todos.get(todo.follow_up).state != "open"
    for fields in ({}, {"confirmed": "yes"}):
        page = flower.post(
            "/todo/change", {"key": todo.follow_up}, action="cancel", version=version, **fields
        )
        assert (page.status_code, "has changed since you looked" in words(page)) == (409, True)
    assert once.todos.wait(todo.follow_up, PATIENCE).state == "failed"


@in_browser
def test_todo_shows_what_it_waits_for_and_where_it_landed(once, flower, browser):
    first = finish(once, "first", "landing", body=script("echo exit 1 > verify.sh"))
    once.todos.add("Second", "landing", "second", body=script(FIX), after=["first"])
    assert "waits for first:follow-up (first failed" in words(flower.get("/todos"))
    for page in (flower.get(), flower.get("/todos", state="to_follow_up")):
        assert ("key=first" in page.text, "key=second" in page.text) == (True, False)
    browser.open("/onceproof/todo", key="second")
    assert ("It waits for" in browser.text("#waits"), browser.all("[value=start]")) == (True, [])
    browser.photograph("queued")
    once.todos.cancel("second")
    once.todos.cancel(first.follow_up)

    landed = finish(once, "landed", "landing", body=script(FIX))
    told = f"It has landed on trunk , as {landed.runs[-1].commit}"
    assert told in words(flower.get("/todo", key="landed"))
    assert "landed on trunk" in words(flower.get("/todos"))


def test_failed_commit_is_judged_again_under_terms_that_a_person_gives(once, flower):
    todo = finish(once, "strict", "fix", body=script(FIX))
    page = flower.get("/todo", key="strict")
    assert 'id="rejudge"' in page.text
    tie = str(todo.runs[-1].verdict).splitlines()[0]
    assert f"Verdict failed {tie} Why it failed" in words(page)
    assert f"Not checked {tie}" not in words(page)
    refused = flower.post("/todo/rejudge", {"key": "strict"}, may_break="a::b", proof="nonsense")
    assert (refused.status_code, "a::b</textarea>" in refused.text) == (400, True)
    flower.post("/todo/rejudge", {"key": "strict"}, proof="no-regression")
    again = once.todos.wait(todo.follow_up, PATIENCE)
    assert (again.state, again.rejudged_by) == ("done", USER)
    assert 'id="rejudge"' not in flower.get("/todo", key="strict").text
