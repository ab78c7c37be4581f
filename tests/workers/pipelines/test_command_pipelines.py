"""Worktrees, hosts, secrets and a todo's text. The verifier is a line of shell, for speed."""

import fcntl
import shlex
import sys

import pytest

from support.repositories import FIX, git, obeying, script, serve, shared
from support.todos import await_review, everything_stored, finish, said
from support.waiting import PATIENCE, eventually

SECRET = "correct horse battery"
VERIFIER = """
grep -q 'a + b' calc.py && passed=true || passed=false
echo "$KEY"
printf '{"checks": [{"name": "adds %s", "passed": %s}]}' "$KEY" $passed > "$0"
"""
QUICK = {"proof": "checks", "verifier": ["sh", "-c", VERIFIER, "{report}"]}
PIPELINES = {
    "quick": QUICK,
    "twice": {**QUICK, "max_runs": 2},
    "secret": {**QUICK, **{f"env.{role}": ["KEY"] for role in ("planner", "worker", "verifier")}},
    "built": {**QUICK, "setup": [["sh", "-c", "echo built > built.txt"]]},
    "unbuilt": {**QUICK, "setup": [["sh", "-c", "echo No compiler; exit 2"]]},
    "garbled": {
        **QUICK,
        "verifier": ["sh", "-c", 'echo "$KEY" > "$0"', "{report}"],
        "env.verifier": ["KEY"],
    },
    "nowhere": {**QUICK, "base": "no-such-branch"},
    "repeated": {"proof": "checks", "verifier": obeying("verifier"), "repeat": 3},
}


@pytest.fixture(scope="module")
def worker(module_sandbox, once):
    env = {"KEY": SECRET, "UNNAMED": "kept back"}
    return module_sandbox.worker("apps.repairs", pool="prefork", concurrency=2, env=env)


@pytest.fixture(scope="module")
def once(module_sandbox):
    return serve(module_sandbox, **PIPELINES)


def worktree(sandbox, todo):
    return sandbox.folder / ".onceproof" / "workspace" / "worktrees" / todo.id


def step(todo, name):
    return [evidence for evidence in todo.runs[-1].evidence if evidence.step == name][-1]


def blocking(path):
    """A line that creates `path` and holds a lock on it for as long as its process lives."""
    code = "import fcntl,os,sys,time; p=sys.argv[1]; f=open(p+'~','w'); fcntl.flock(f,2)"
    code += "; os.rename(f.name,p)"
    return f'{shlex.quote(sys.executable)} -c "{code}; time.sleep(120)" {path}'


def is_free(path):
    with path.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.usefixtures("worker")
class TestOnOneHost:
    def test_a_todos_text_is_never_syntax_an_option_a_ref_or_a_path(self, module_sandbox, once):
        text = "--force ../../x $(touch pwned); `touch pwned` {report} HEAD:refs/heads/main"
        body = script(FIX, 'cp "$TASK" task.md')
        todo = finish(once, text, "quick", title=text, body=body, params={"note": text})
        repository, run = module_sandbox.folder / "shop", todo.runs[0]
        assert (todo.state, run.branch) == ("done", f"onceproof/{todo.id}")
        assert git(repository, "log", "-1", "--format=%s", run.commit) == text
        task = git(repository, "show", f"{run.commit}:task.md")
        assert task.startswith(f"# {text}")
        assert "exit with status 3" in task
        assert not list(module_sandbox.folder.rglob("pwned"))

    def test_a_secret_is_passed_only_if_named_and_is_stored_nowhere(
        self, module_sandbox, once, worker
    ):
        leak = 'echo "the key is $KEY, not ${UNNAMED:-this}"'
        body = script(FIX, leak, "echo password=hunter22x > key.txt", planner=[leak])
        todo = finish(once, "secret", "planned-secret", body=body)
        assert todo.state == "done"
        assert "the key is [redacted], not this" in step(todo, "worker").output
        assert "+password=[redacted]" in step(todo, "worker").diff
        assert step(todo, "verifier").checks[0].name == "adds [redacted]"
        assert SECRET not in everything_stored(module_sandbox) + worker.output()

    def test_the_next_run_goes_on_from_the_last_with_its_reasons(self, module_sandbox, once):
        body = script(f'if grep -q "^- Failed: adds" "$TASK"; then {FIX}; else date > first; fi')
        todo = finish(once, "twice", "twice", body=body)
        first, second = todo.runs
        assert (todo.state, first.verdict.passed, first.branch) == ("done", False, second.branch)
        assert git(module_sandbox.folder / "shop", "rev-parse", f"{second.commit}^") == first.commit

    def test_a_reviewers_feedback_outlasts_a_planner_that_fails(self, module_sandbox, once):
        calls = shared(module_sandbox) / "planner-calls"
        planner = [f"echo >> {calls}", f"test $(wc -l < {calls}) != 2", 'cat "$TASK"']
        once.todos.add("Fix", "planned-twice", "sent back", body=script(FIX, planner=planner))
        await_review(once, "sent back")
        once.reviews.revise("sent back", 1, by="reviewer", feedback="Leave the API alone.")
        plan = await_review(once, "sent back", 2).subject
        assert "Leave the API alone." in plan
        assert "Your earlier plan" in plan
        once.reviews.approve("sent back", 2, by="reviewer")
        assert once.todos.wait("sent back", PATIENCE).state == "done"

    def test_a_report_that_is_refused_leaves_no_part_of_a_secret(self, module_sandbox, once):
        todo = finish(once, "garbled", "garbled", body=script(FIX))
        assert "neither JUnit XML nor JSON" in said(todo)
        assert SECRET[:13] not in everything_stored(module_sandbox)

    def test_what_setup_and_the_planner_leave_is_not_the_workers_work(self, once):
        body = script("test -f built.txt", planner=[FIX, "echo Change the sign"])
        assert "delivered nothing" in said(finish(once, "idle", "planned-built", body=body))
        todo = finish(once, "busy", "built", body=script(FIX))
        assert [change.path for change in step(todo, "worker").changes] == ["calc.py"]
        assert todo.state == "done"

    @pytest.mark.parametrize(
        ("pipeline", "reason"), [("unbuilt", "No compiler"), ("nowhere", "no-such-branch")]
    )
    def test_a_pipeline_that_cannot_work_says_why(self, once, pipeline, reason):
        todo = finish(once, pipeline, pipeline, body=script(FIX))
        assert todo.state == "failed"
        assert reason in said(todo)

    def test_every_repeat_must_pass(self, once):
        report = """echo '{"checks": [{"name": "a", "passed": '$ok'}]}' > "$ONCEPROOF_REPORT" """
        flaky = ["echo >> n.log", "test $(wc -l < n.log) = 3 && ok=false || ok=true", report]
        todo = finish(once, "flaky", "repeated", body=script(FIX, verifier=flaky))
        assert "a (not the same on every repeat)" in said(todo)

    def test_output_is_live_and_a_cancel_ends_the_command(self, module_sandbox, once):
        lock = shared(module_sandbox) / "cancel.lock"
        body = script('echo "thinking about $KEY"', blocking(lock))
        todo = once.todos.add("Fix", pipeline="secret", key="cancel", body=body)
        output = once._runtime.pipelines.inspection.output
        eventually(
            lambda: "thinking about [redacted]\n" in [p.text for p in output("cancel")], "output"
        )
        eventually(lock.exists, "the command to block")
        assert once.todos.cancel("cancel").state == "cancelled"
        eventually(lambda: is_free(lock), "the command to end")
        eventually(lambda: not worktree(module_sandbox, todo).exists(), "the clean-up")
        assert not git(module_sandbox.folder / "shop", "branch", "--list", f"onceproof/{todo.id}")

    def test_endless_output_is_bounded_in_the_evidence_and_the_live_log(self, once):
        loud = "for i in 1 2 3 4 5 6 7 8; do yes noise | head -c 3000000; sleep 0.3; done"
        todo = finish(once, "loud", "quick", body=script("echo first", loud, "echo last", FIX))
        live = "".join(piece.text for piece in once._runtime.pipelines.inspection.output("loud"))
        for text in (step(todo, "worker").output, live):
            assert len(text) <= 2**20 + 1000
            assert "\nlast\n" in text
        assert "\nfirst\n" in step(todo, "worker").output

    def test_a_wrong_branch_runs_nothing_and_opens_the_same_review_again(
        self, module_sandbox, once
    ):
        ran = shared(module_sandbox) / "ran"
        todo = once.todos.add("Fix", "planned-quick", "astray", body=script(FIX, f"touch {ran}"))
        await_review(once, "astray")
        tokens, folder = once.reviews.tokens("astray", 1), worktree(module_sandbox, todo)
        git(folder, "switch", "--quiet", "--create", "other")
        (folder / "notes.txt").write_text("mine")

        once.reviews.decide(tokens.approve, by="reviewer")
        assert "is on the branch other" in await_review(once, "astray").reason
        assert "is on the branch other" in said(once.todos.get("astray"))
        assert (ran.exists(), (folder / "notes.txt").read_text()) == (False, "mine")

        git(folder, "switch", "--quiet", f"onceproof/{todo.id}")
        once.reviews.decide(tokens.approve, by="reviewer")
        todo = once.todos.wait("astray", PATIENCE)
        assert (todo.state, len(todo.runs), once.reviews.get("astray").version) == ("done", 1, 1)

    def test_approved_work_does_not_begin_while_the_repository_is_away(self, module_sandbox, once):
        once.todos.add("Fix", "planned-quick", "away", body=script(FIX))
        await_review(once, "away")
        moved = (module_sandbox.folder / "shop").rename(module_sandbox.folder / "moved")
        try:
            once.reviews.approve("away", 1, by="reviewer")
            assert "cannot be had" in await_review(once, "away").reason
        finally:
            moved.rename(module_sandbox.folder / "shop")
        once.reviews.approve("away", 1, by="reviewer")
        assert once.todos.wait("away", PATIENCE).state == "done"

    def test_clean_up_spares_what_awaits_review_or_is_on_another_branch(self, module_sandbox, once):
        waiting = once.todos.add("Fix", "planned-quick", "waiting", body=script(FIX))
        await_review(once, "waiting")
        astray = finish(once, "left", "quick", body=script(FIX, "git switch -qc mine"))
        ended = finish(once, "ended", "quick", body=script(FIX))
        eventually(lambda: not worktree(module_sandbox, ended).exists(), "the clean-up")
        assert worktree(module_sandbox, waiting).exists()
        assert "a + b" in (worktree(module_sandbox, astray) / "calc.py").read_text()
        assert once.todos.get("waiting").state == "awaiting_review"

    def test_work_that_cannot_be_pushed_is_kept(self, module_sandbox, once):
        hook = module_sandbox.folder / "shop" / ".git" / "hooks" / "pre-receive"
        hook.parent.mkdir(exist_ok=True)
        hook.write_text("#!/bin/sh\necho Pushes are frozen; exit 1")
        hook.chmod(0o755)
        try:
            refused = finish(once, "refused", "quick", body=script(FIX))
        finally:
            hook.unlink()
        assert "Pushes are frozen" in said(refused)
        ended = finish(once, "after refused", "quick", body=script(FIX))
        eventually(lambda: not worktree(module_sandbox, ended).exists(), "the clean-up")
        assert "a + b" in (worktree(module_sandbox, refused) / "calc.py").read_text()


def test_a_plan_resumes_on_another_host_against_the_base_that_it_saw(sandbox):
    once = serve(sandbox, quick=QUICK)
    first = sandbox.worker("apps.repairs")
    planned = once.todos.add(
        "Fix", "planned-quick", "k", body=script(FIX, 'grep -x "Change.*" "$TASK"')
    )
    await_review(once, "k")
    first.kill()
    sandbox.redis.flushdb()
    base = git(sandbox.folder / "shop", "rev-parse", "main")
    git(sandbox.folder / "shop", "commit", "--quiet", "--allow-empty", "--message=Move on")

    sandbox.worker("apps.repairs", env={"ONCEPROOF_WORKSPACE": str(sandbox.folder / "host-2")})
    once.reviews.approve("k", 1, by="reviewer")
    todo = once.todos.wait("k", PATIENCE)
    assert (todo.state, todo.runs[0].base_commit) == ("done", base)
    assert todo.runs[0].branch == f"onceproof/{planned.id}"


def test_a_killed_worker_takes_its_command_along_and_the_next_starts_clean(sandbox):
    once, lock = serve(sandbox, quick=QUICK), shared(sandbox) / "first.lock"
    first_time = f"if ! test -e {lock}; then date > half-done; {blocking(lock)}; fi"
    doomed = sandbox.worker("apps.repairs")
    once.todos.add("Fix", pipeline="quick", key="k", body=script(first_time, FIX))
    eventually(lock.exists, "the command to block")
    doomed.kill()
    eventually(lambda: is_free(lock), "the command to end")

    sandbox.worker("apps.repairs", pool="gevent", concurrency=2)
    todo = once.todos.wait("k", PATIENCE)
    assert (todo.state, len(todo.runs), step(todo, "worker").attempt) == ("done", 1, 2)
    assert [change.path for change in step(todo, "worker").changes] == ["calc.py"]


def test_a_frozen_host_that_wakes_cannot_replace_the_verified_work(sandbox):
    once, started, go = (
        serve(sandbox, quick=QUICK),
        shared(sandbox) / "started",
        shared(sandbox) / "go",
    )
    stale = f"touch {started}; until test -e {go}; do sleep 0.05; done; date > stale"
    body = script(f"if test -e {started}; then {FIX}; else {stale}; fi")
    frozen = sandbox.worker("apps.repairs")
    once.todos.add("Fix", pipeline="quick", key="k", body=body)
    eventually(started.exists, "the command to start")
    frozen.freeze()
    go.touch()
    sandbox.worker("apps.repairs", env={"ONCEPROOF_WORKSPACE": str(sandbox.folder / "host-2")})
    todo = once.todos.wait("k", PATIENCE)

    frozen.thaw()
    eventually(lambda: step(once.todos.get("k"), "worker").attempt == 1, "the first attempt to end")
    assert (todo.state, once.todos.get("k").state) == ("done", "done")
    assert git(sandbox.folder / "shop", "rev-parse", todo.runs[0].branch) == todo.runs[0].commit
