"""What reaches the base has been verified as it is, and reaches it once."""

import pytest

from support.backlogs import Backlog
from support.commands import Commands
from support.repositories import git
from support.todos import said
from support.waiting import eventually

# A hook runs with the push half made: before the branch moves, or after.
HOOK = """#!/bin/sh
while read old new ref; do
    script="../{name}.${{ref##*/}}"
    if test -e "$script"; then mv "$script" "$script.ran"; sh "$script.ran" || exit 1; fi
    test "$ref" != refs/heads/guarded || {{ echo Reviews only; exit 1; }}
done
"""


@pytest.fixture(scope="module")
def backlog(module_sandbox):
    lands = {"land": True}
    copy = str(module_sandbox.folder / "copy")
    pipelines = {"lands": lands, "twice": {**lands, "max_runs": 2}, "copy": {**lands, "repo": copy}}
    backlog = Backlog(module_sandbox, **pipelines)
    (backlog.repo / "hooks").mkdir(exist_ok=True)
    for name in ("pre-receive", "post-receive"):
        (backlog.repo / "hooks" / name).write_text(HOOK.format(name=name))
        (backlog.repo / "hooks" / name).chmod(0o755)
    backlog.workers = [backlog.worker()]
    return backlog


def pushes(backlog, branch):
    """Each commit that a push has put at its tip, oldest first."""
    entries = git(backlog.repo, "reflog", "--format=%H %gs", branch).splitlines()
    return [line.split()[0] for line in reversed(entries) if line.endswith("push")]


def side_by_side(backlog, pipeline, base, **work):
    """All start from the same commit, and finish together."""
    for key, line in work.items():
        backlog.add(key, pipeline, line, backlog.stop_at(key), base=base)
        backlog.reached(key)
    for key in work:
        backlog.go_on(key)
    return [backlog.once.todos.wait(key, 120) for key in work]


def test_work_lands_as_the_commit_that_was_verified_and_the_next_starts_there(backlog):
    backlog.add("first", "lands", base="HEAD")
    backlog.add("second", "lands", "cp first.txt second.txt", after="first")
    second, first = backlog.end("second"), backlog.end("first")
    assert pushes(backlog, "main") == [first.runs[0].commit, second.runs[0].commit]
    assert (first.landed_on, second.runs[0].base_commit) == ("main", first.runs[0].commit)
    assert f"main, as {backlog.tip()}" in Commands(backlog.app)("todos show second").output


def test_on_a_base_that_has_moved_the_merge_is_verified_before_it_lands(backlog):
    base = backlog.branch("busy")
    todos = side_by_side(backlog, "lands", base, a="echo 1 cent > a.txt", b="echo 2 cents > b.txt")
    assert [(todo.state, len(todo.runs)) for todo in todos] == [("done", 1)] * 2
    assert backlog.files(base) == {"a.txt", "b.txt"}
    assert sorted(pushes(backlog, base)) == sorted(todo.runs[0].commit for todo in todos)
    assert set(pushes(backlog, base)) <= set(backlog.verified("lands"))


def test_two_that_pass_alone_and_fail_together_do_not_both_land(backlog):
    base, work = backlog.branch("clash"), {k: f"echo 1 cent > {k}.txt" for k in ("left", "right")}
    done, failed = sorted(side_by_side(backlog, "lands", base, **work), key=lambda todo: todo.state)
    assert (done.state, failed.state, failed.landed_on) == ("done", "failed", None)
    assert pushes(backlog, base) == [done.runs[0].commit]
    assert "tests/not_both" in said(failed)
    merged = f"passed alone, but not once it was merged onto clash ({done.runs[0].commit[:10]})"
    assert merged in failed.runs[0].verdict.reasons[0]


def test_a_conflict_fails_the_run_with_its_files_and_the_next_starts_from_the_new_base(backlog):
    base = backlog.branch("conflict")
    backlog.add("mine", "twice", "echo 5 cents >> price.txt", backlog.stop_at("mine"), base=base)
    backlog.reached("mine")
    theirs = backlog.push(base, "price.txt", "9 cents\n")
    backlog.go_on("mine")
    first, second = backlog.end("mine").runs
    assert first.verdict.reasons[0].endswith(
        f"conflicts with conflict ({theirs[:10]}) in price.txt."
    )
    assert pushes(backlog, base) == [theirs, second.commit]
    assert git(backlog.repo, "show", f"{base}:price.txt") == "9 cents\n5 cents"


def test_the_run_after_a_merge_that_failed_goes_on_from_the_merge(backlog):
    base = backlog.branch("mended")
    work = "if test -e left.txt; then mv right.txt beside.txt; else echo 1 cent > right.txt; fi"
    backlog.add("mends", "twice", work, backlog.stop_at("mends"), base=base)
    backlog.reached("mends")
    backlog.push(base, "left.txt", "theirs\n")
    backlog.go_on("mends")
    assert [run.verdict.passed for run in backlog.end("mends").runs] == [False, True]
    assert (backlog.files(base), len(pushes(backlog, base))) == ({"left.txt", "beside.txt"}, 2)


def test_commits_that_were_taken_out_of_the_base_are_not_brought_back(backlog):
    base = backlog.branch("rewritten")
    backlog.push(base, "mistake.txt", "oops\n")
    backlog.add("late", "lands", "echo 1 cent > late.txt", backlog.stop_at("late"), base=base)
    backlog.reached("late")
    git(backlog.repo, "branch", "--force", base, backlog.first)
    backlog.go_on("late")
    assert "was rewritten" in said(backlog.end("late", "failed"))
    assert backlog.tip(base) == backlog.first


def test_a_push_that_the_repository_refuses_fails_the_todo_with_its_words(backlog):
    backlog.add("refused", "lands", base=backlog.branch("guarded"))
    assert "Reviews only" in said(backlog.end("refused", "failed"))
    assert backlog.tip("guarded") == backlog.first


def test_a_base_that_cannot_take_a_push_is_refused_before_any_work(backlog):
    git(backlog.repo, "tag", "v1", backlog.first)
    for key, pipeline, base, words in [
        ("tag", "lands", "v1", "needs a base that is a branch"),
        ("commit", "lands", backlog.first, "needs a base that is a branch"),
        ("checked-out", "copy", None, "receive.denyCurrentBranch updateInstead"),
    ]:
        backlog.add(key, pipeline, base=base)
        todo = backlog.end(key, "failed")
        assert words in said(todo)
        assert [evidence.step for evidence in todo.runs[0].evidence] == ["prepare"]
    git(backlog.copy, "config", "receive.denyCurrentBranch", "updateInstead")
    backlog.once.todos.start("checked-out:follow-up")
    backlog.end("checked-out:follow-up")
    assert (backlog.copy / "checked-out.txt").exists()


def test_a_crash_and_a_cancel_just_after_the_push_leave_the_todo_done(backlog):
    base = backlog.branch("crash")
    (backlog.folder / "post-receive.crash").write_text(backlog.stop_at("pushed"))
    backlog.add("crash", "lands", base=base)
    backlog.reached("pushed")
    backlog.workers.pop().kill()
    backlog.go_on("pushed")
    landed = backlog.tip(base)
    backlog.push(base, "later.txt", "later\n")
    todo = backlog.once.todos.cancel("crash", by="ann")
    assert (todo.state, todo.waits_for) == ("running", "its work to land on crash")
    backlog.workers.append(backlog.worker())
    assert backlog.end("crash").runs[0].commit == landed
    assert pushes(backlog, base) == [landed, backlog.tip(base)]


def test_a_cancel_before_the_push_lands_nothing_even_across_an_outage(backlog):
    base, away = backlog.branch("cancel"), backlog.folder / "away.git"
    (backlog.folder / "pre-receive.cancel").write_text(f"mv {backlog.repo} {away}; exit 1")
    backlog.add("cancel", "lands", base=base)

    def problems():
        return [each.problem or "" for each in backlog.once.todos.get("cancel").runs[0].evidence]

    eventually(lambda: sum("will try again" in each for each in problems()) > 1, "a second try")
    assert backlog.once.todos.cancel("cancel", by="ann").state == "running"
    away.rename(backlog.repo)
    assert "Cancelled by ann." in said(backlog.end("cancel", "cancelled"))
    assert backlog.tip(base) == backlog.first
