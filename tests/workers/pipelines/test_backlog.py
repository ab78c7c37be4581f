"""Todos that wait for one another and for their turn, with terms of their own."""

import pytest

from onceproof import InvalidCall, StaleDecision
from support.backlogs import Backlog
from support.commands import Commands
from support.repositories import git
from support.todos import await_review, everything_stored, said
from support.waiting import eventually

BREAK = "echo 'now in cents' > cents.txt; : > price.txt"
PIPELINES = {
    "plain": {},
    "twice": {"max_runs": 2},
    "two": {"max_active": 2, "proof": "no-regression"},
    "one": {"max_active": 1},
    "planned": {"max_active": 1, "planner": ["echo", "Write the file."]},
    "edited": {},
}


@pytest.fixture(scope="module")
def backlog(module_sandbox):
    return Backlog(module_sandbox, **PIPELINES)


@pytest.fixture(scope="module")
def worker(backlog):
    return backlog.worker()


pytestmark = pytest.mark.usefixtures("worker")


def test_twenty_todos_run_one_baseline_and_two_at_a_time_in_order(backlog):
    keys = [f"n{number}" for number in range(20)]
    # Most give up at once, which is quick. Each still owes a baseline.
    for key in keys:
        backlog.add(key, "two", *(() if key in keys[:2] else ["exit 3"]))
    for key in keys:
        backlog.end(key, "done" if key in keys[:2] else "failed")
    assert backlog.verified("two").count(backlog.first) == 1
    began, at_work = [], set()
    for kind, key in backlog.events(*keys):
        if kind == "todo.running":
            began.append(key)
            at_work.add(key)
            assert len(at_work) <= 2
        elif kind in ("todo.done", "todo.failed"):
            at_work.remove(key)
    assert began == keys


def test_a_started_todo_is_finished_before_the_next_begins(sandbox):
    backlog = Backlog(sandbox, free={}, two={"max_active": 2})
    keys = {name: [f"{name}{n}" for n in range(count)] for name, count in (("free", 3), ("two", 5))}
    for name, its in keys.items():
        for key in its:
            backlog.add(key, name, *(() if key == its[0] else ["exit 3"]))
    sandbox.worker("apps.repairs")
    for first, *others in keys.values():
        backlog.end(first)
        for key in others:
            backlog.end(key, "failed")
        events = backlog.events(first, *others)
        begun = [
            key for kind, key in events[: events.index(("todo.done", first))] if "run." in kind
        ]
        assert set(begun) == {first}


def test_a_todo_waits_its_turn_and_takes_that_of_one_which_is_cancelled(backlog):
    backlog.add("holder", "one", backlog.stop_at("holder"))
    backlog.reached("holder")
    assert backlog.add("next", "one").waits_for == "its turn"
    assert backlog.once.todos.start("next").state == "open"
    cli = Commands(backlog.app)
    assert "waits for its turn" in cli("todos list --pipeline one").output
    with pytest.raises(TimeoutError, match="It waits for its turn"):
        backlog.once.todos.wait("next", 0)
    backlog.once.todos.cancel("holder")
    assert backlog.end("next").waits_for is None


def test_a_plan_in_review_takes_no_turn_from_others(backlog):
    for key in ("p1", "p2"):
        backlog.add(key, "planned")
    for key in ("p2", "p1"):
        backlog.once.reviews.approve(key, await_review(backlog.once, key).version, by="ann")
        backlog.end(key)


def test_a_todo_starts_from_the_work_of_all_before_it_and_of_a_follow_up(backlog):
    backlog.add("a", "plain")
    backlog.add("b", "plain", 'grep -q "^## Feedback" "$TASK"', "echo 42 cents > b.txt")
    backlog.add("c", "plain", "cat a.txt b.txt > c.txt", after=["a", "b"])
    backlog.waits("c", "b:follow-up (b failed; not started)")
    assert backlog.once.todos.get("c").state == "open"
    backlog.once.todos.start("b:follow-up")
    [run] = backlog.end("c").runs
    assert backlog.files(run.commit) == {"a.txt", "b.txt", "c.txt"}
    assert [change.path for e in run.evidence for change in e.changes] == ["c.txt"]
    assert backlog.tip() == backlog.first


def test_work_that_conflicts_is_not_started_from(backlog):
    for key in ("x", "y"):
        backlog.add(key, "plain", f"echo {key} cents each > price.txt")
    backlog.add("z", "plain", after=["x", "y"])
    assert "conflict in price.txt" in said(backlog.end("z", "failed"))


def test_todos_after_a_cancelled_one_are_cancelled_and_say_why(backlog):
    backlog.add("root", "plain", backlog.stop_at("root"))
    backlog.add("child", "plain", after="root")
    backlog.add("grandchild", "plain", after="child")
    backlog.once.todos.cancel("root")
    assert "after child, which is cancelled" in said(backlog.end("grandchild", "cancelled"))
    with pytest.raises(InvalidCall, match="'root', which will never be done"):
        backlog.add("late", "plain", after="root")


def test_a_worker_that_gives_up_is_not_run_again(backlog):
    backlog.add("gives-up", "twice", "echo No such API; exit 3")
    backlog.add("crashes", "twice", "exit 1")
    assert len(backlog.end("gives-up", "failed").runs) == 1
    assert len(backlog.end("crashes", "failed").runs) == 2
    with pytest.raises(InvalidCall, match="left no commit to judge"):
        backlog.once.todos.rejudge("gives-up", "ann")


def test_a_commit_is_judged_again_under_a_persons_terms_with_no_worker(backlog):
    todos, calls = backlog.once.todos, backlog.folder / "calls"
    backlog.add("breaks", "plain", BREAK, f"echo >> {calls}", proof="no-regression")
    [failed] = backlog.end("breaks", "failed").runs
    line = "todos rejudge breaks --may-break tests/has_price --by ann"
    assert Commands(backlog.app).json(line)["key"] == "breaks:follow-up"
    todo = backlog.end("breaks:follow-up")
    assert (todo.runs[0].commit, calls.read_text()) == (failed.commit, "\n")
    assert backlog.tip(todo.runs[0].branch) == failed.commit
    assert (todo.rejudged_by, todo.may_break) == ("ann", ["tests/has_price"])
    assert "Rejudged by ann" in str(todo.runs[0].verdict)
    assert todos.rejudge("breaks", "ann", ["tests/has_price"]) == todo
    with pytest.raises(StaleDecision):
        todos.rejudge("breaks", "ann", proof="checks")
    with pytest.raises(InvalidCall, match="only a failed todo"):
        todos.rejudge(todo.key, "ann")


def test_hidden_tests_reach_only_the_verifier_and_are_erased(backlog):
    hidden = {"tests/hidden": "echo only the verifier reads this; grep -q 7 price.txt\n"}
    work = 'if grep -q "^## Feedback" "$TASK"; then echo 7 cents; else echo 6 cents; fi > price.txt'
    backlog.add("hidden", "plain", work, 'cat "$TASK" tests/*', hidden_tests=hidden)
    assert "did not pass" in said(backlog.end("hidden", "failed"))
    backlog.once.todos.start("hidden:follow-up")
    todo = backlog.end("hidden:follow-up")
    assert todo.hidden_tests == ["tests/hidden"]
    assert everything_stored(backlog.sandbox).count("only the verifier reads") == 2
    assert "only the verifier reads" not in git(backlog.repo, "log", "--all", "--patch")
    backlog.once.todos.forget("hidden")
    assert "only the verifier reads" not in everything_stored(backlog.sandbox)


def test_a_baseline_that_had_a_problem_is_not_used_again(backlog):
    base = backlog.push(
        backlog.branch("shaky"), "tests/shaky", f"test -e {backlog.folder}/ok || kill $PPID\n"
    )
    terms = {"base": "shaky", "proof": "no-regression"}
    backlog.add("shaky", "plain", **terms)
    backlog.end("shaky", "failed")
    (backlog.folder / "ok").touch()
    backlog.add("steady", "plain", **terms)
    assert backlog.end("steady").runs[0].base_commit == base


def test_an_edit_is_picked_up_also_by_a_run_under_way_and_a_broken_one_is_not(backlog, worker):
    calls = backlog.folder / "edited.calls"
    backlog.add("during", "edited", BREAK, f"echo >> {calls}", backlog.stop_at("during"))
    backlog.reached("during")
    backlog.write(edited={"protect": ["price.txt"]}, added={})
    backlog.add("new", "added")
    backlog.end("new")
    backlog.file.write_text("[pipelines.added\n")
    eventually(lambda: "stay as they were before the edit" in worker.output(), "the report")
    backlog.go_on("during")
    assert "protected files: price.txt" in said(backlog.end("during", "failed"))
    assert calls.read_text() == "\n"
    backlog.write()
