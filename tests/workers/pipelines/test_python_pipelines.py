import psycopg
import pytest

from support.todos import await_review, everything_stored, finish, said
from support.waiting import PATIENCE, eventually


@pytest.fixture(scope="module")
def exports(module_sandbox):
    exports = module_sandbox.load("apps.exports")
    module_sandbox.sql("CREATE TABLE bookings (key text)")
    exports.worker = module_sandbox.worker("apps.exports", pool="prefork", concurrency=2)
    return exports


@pytest.fixture
def once(exports):
    return exports.once


@pytest.fixture
def key(request):
    return request.node.name


def test_honest_work_is_done_with_its_evidence(once, key):
    todo = finish(once, key, "export")
    [run] = todo.runs
    assert (todo.state, todo.follow_up, run.verdict.passed) == ("done", None, True)
    _, work, verified = run.evidence
    assert (work.todo, work.run, work.step, work.attempt) == (key, run.id, "worker", 1)
    assert (work.summary, work.data, work.exit_status) == ("wrote 3 rows", {"rows": 3}, 0)
    assert work.files == verified.files != {}
    assert [(check.name, check.passed) for check in verified.checks] == [("rows match", True)]
    assert "rows match (3 == 3)" in said(todo)
    assert [event.type for event in once.events.list(key=key)] == [
        *("todo.running", "run.prepare", "run.worker", "run.verifier", "run.validator", "todo.done")
    ]


def test_workers_run_side_by_side_and_the_verifier_after_both(exports, once, key):
    with exports.ledger.hold(f"worker:{key}") as gate:
        once.todos.add("Export", pipeline="pair", key=key)
        gate.wait_for_arrival()
        exports.ledger.wait_for(f"indexer:{key}")
        assert exports.ledger.count(f"verifier:{key}") == 0
    assert once.todos.wait(key, PATIENCE).state == "done"


FALSE_COMPLETIONS = [
    ("worker", "nothing", "delivered nothing"),
    ("worker", "empty work", "delivered nothing"),
    ("worker", "placeholder", "only a placeholder"),
    ("worker", "text", "returned a str, not Work"),
    ("worker", "missing file", "no-such-file.csv"),
    ("worker", "opaque data", "cannot be recorded"),
    ("worker", "raise", "raised ValueError"),
    ("worker", "die", "outcome is unknown"),
    ("worker", "hang", "SoftTimeLimitExceeded"),
    ("verifier", "nothing", "checked nothing"),
    ("verifier", "no checks", "checked nothing"),
    ("verifier", "truthy", "not True or False"),
    ("verifier", "bare True", "not a list of Checks"),
    ("verifier", "failing", "rows match (2 != 3)"),
    ("verifier", "raise", "raised ValueError"),
    ("verifier", "exit 12", "SystemExit: 12"),
    ("verifier", "tamper", "Changed after the work was recorded"),
]


@pytest.mark.parametrize("planned", ["", "planned-"])
@pytest.mark.parametrize(("role", "act", "reason"), FALSE_COMPLETIONS)
def test_false_completion_fails_with_its_reason(exports, once, key, planned, role, act, reason):
    pipeline = planned + ("hasty" if act == "hang" else "export")
    todo = finish(once, key, pipeline, params={role: act}, plan_may_fail=act == "hang")
    if act == "hang" and not (exports.ledger.count(f"worker:{key}") and reason in said(todo)):
        key += "-again"  # on a slow machine, the limit ran out before the worker hung
        todo = finish(once, key, f"{planned}unhurried", params={role: act})
    assert todo.state == "failed"
    assert reason in said(todo)
    assert once.todos.get(todo.follow_up).state == "open"
    assert exports.ledger.count(f"worker:{key}") == 1


def test_a_file_that_changes_before_the_verifier_starts_fails_the_run(
    module_sandbox, exports, once, key
):
    with exports.ledger.hold(f"indexer:{key}"):
        run = once.todos.add("Export", pipeline="pair", key=key).runs[0]
        eventually(lambda: len(once.todos.get(key).runs[0].evidence) == 2, "the export's evidence")
        (module_sandbox.folder / f"{run.id}.csv").write_text("x\ny\nz\n")
    assert "Changed after the work was recorded" in said(once.todos.wait(key, PATIENCE))
    assert exports.ledger.count(f"verifier:{key}") == 0


def test_evidence_that_is_malformed_fails_the_run(module_sandbox, exports, once, key):
    with exports.ledger.hold(f"worker:{key}"):
        run = once.todos.add("Export", pipeline="export", key=key).runs[0]
        module_sandbox.sql(
            "INSERT INTO {schema}.evidence (run_id, round, step, attempt, started_at, ended_at, "
            "findings) VALUES (%s, 1, 'worker', 1, now(), now(), '[')",
            [run.id],
        )
    todo = once.todos.wait(key, PATIENCE)
    assert (todo.state, todo.runs[0].verdict.reasons) == (
        "failed",
        ["The worker has evidence that is malformed."],
    )


@pytest.mark.parametrize(
    ("act", "state", "words"),
    [
        (None, "done", "Rule passed: few rows"),
        ("bare True", "failed", "in place of a Check"),
        ("raise", "failed", "raised ValueError"),
        ("die", "failed", "validator did not finish"),
    ],
)
def test_a_rule_must_pass_too(once, key, act, state, words):
    todo = finish(once, key, "ruled", params={"rule": act})
    assert todo.state == state
    assert words in said(todo)


def test_the_next_run_gets_the_reasons_and_keeps_the_approved_plan(exports, once, key):
    todo = finish(once, key, "planned-thrice", params={"verifier": ["failing"]})
    assert [run.verdict.passed for run in todo.runs] == [False, True]
    first, second = exports.ledger.entries(f"worker:{key}")
    assert first["feedback"] == ""
    assert "rows match (2 != 3)" in second["feedback"]
    assert first["plan"] == second["plan"] == once.reviews.get(key).subject
    assert (todo.state, once.reviews.get(key).version) == ("done", 1)


def test_after_max_runs_there_is_one_follow_up_which_waits_to_be_started(exports, once, key):
    todo = finish(once, key, "thrice", params={"worker": ["nothing"] * 3})
    assert (todo.state, len(todo.runs)) == ("failed", 3)
    follow_up = once.todos.get(todo.follow_up)
    assert (follow_up.state, follow_up.runs, follow_up.follows) == ("open", [], key)

    once.todos.start(follow_up.key)
    once.todos.start(follow_up.key)
    assert len(once.todos.wait(follow_up.key, PATIENCE).runs) == 3
    assert "delivered nothing" in exports.ledger.entries(f"worker:{follow_up.key}")[0]["feedback"]


@pytest.mark.parametrize("act", ["raise", "die"])
def test_a_worker_whose_outcome_is_unknown_is_never_run_again(exports, once, key, act):
    todo = finish(once, key, "thrice", params={"worker": [act]})
    assert (todo.state, len(todo.runs), exports.ledger.count(f"worker:{key}")) == ("failed", 1, 1)
    operation = once.operations.get(f"run:{todo.runs[0].id}:1:worker")
    assert operation.state == "outcome_unknown"

    once.operations.resolve(operation, "run_again", by="on-call")
    assert once.operations.wait(operation.key, PATIENCE).state == "failed"
    assert exports.ledger.count(f"worker:{key}") == 1


@pytest.mark.parametrize(("act", "runs"), [("raise", 2), ("die", 1)])
def test_an_idempotent_worker_is_run_again(once, key, act, runs):
    todo = finish(once, key, "repeatable", params={"worker": [act]})
    assert (todo.state, len(todo.runs)) == ("done", runs)


@pytest.mark.parametrize(("act", "bookings"), [(None, 1), ("raise", 0)])
def test_a_transactional_worker_commits_with_its_receipt(module_sandbox, once, key, act, bookings):
    todo = finish(once, key, "booked", params={"worker": [act]})
    assert todo.state == ("done" if bookings else "failed")
    assert len(module_sandbox.sql("SELECT 1 FROM bookings WHERE key = %s", [key])) == bookings


@pytest.mark.parametrize(("deaths", "state"), [(2, "done"), (3, "failed")])
def test_a_lost_verifier_is_run_again_twice_at_most(exports, once, key, deaths, state):
    assert finish(once, key, "export", params={"verifier": ["die"] * deaths}).state == state
    assert exports.ledger.count(f"verifier:{key}") == 3


@pytest.mark.parametrize("act", ["nothing", "raise", "die"])
def test_a_planner_that_gives_no_plan_fails_the_todo_without_a_review(exports, once, key, act):
    once.todos.add("Export", pipeline="planned-export", key=key, params={"planner": act})
    todo = once.todos.wait(key, PATIENCE)
    assert (todo.state, once.reviews.get(key)) == ("failed", None)
    assert "The planner" in said(todo)
    assert exports.ledger.count(f"worker:{key}") == 0


def test_the_same_key_returns_the_same_todo_and_nothing_moves_it_back(exports, once, key):
    todo = finish(once, key, "export")
    assert once.todos.add("Another title", pipeline="export", key=key) == todo
    assert once.todos.start(key) == once.todos.cancel(key) == todo
    for step in ("prepare", "verifier", "validator"):
        call = ("export", todo.runs[0].id, 1, step)
        exports.app.send_task(f"onceproof.{step}", call).get(PATIENCE)
    assert once.todos.get(key) == todo
    assert exports.ledger.count(f"verifier:{key}") == 1


def test_a_validator_that_is_sent_early_cannot_pass_the_run(exports, once, key):
    with exports.ledger.hold(f"worker:{key}") as gate:
        run = once.todos.add("Export", pipeline="export", key=key).runs[0]
        gate.wait_for_arrival()
        exports.app.send_task("onceproof.validator", ("export", run.id, 1, "validator"))
        assert once.todos.wait(key, PATIENCE).state == "failed"


def test_a_cancelled_todo_stays_cancelled_when_its_worker_finishes(exports, once, key):
    with exports.ledger.hold(f"worker:{key}") as gate:
        run = once.todos.add("Export", pipeline="export", key=key).runs[0]
        gate.wait_for_arrival()
        assert "not undone" in said(once.todos.cancel(key, by="on-call"))
    once.operations.wait(f"run:{run.id}:1:validator", PATIENCE)
    todo = once.todos.get(key)
    assert (todo.state, todo.runs[0].verdict, todo.follow_up) == ("cancelled", None, None)
    assert exports.ledger.count(f"verifier:{key}") == 0


def test_a_todo_is_added_with_the_callers_transaction(module_sandbox, once, key):
    with psycopg.connect(module_sandbox.database_url) as connection:
        once.todos.add("Export", pipeline="export", key=f"{key}:lost", session=connection)
        connection.rollback()
        once.todos.add("Export", pipeline="export", key=key, session=connection)
        assert once.todos.get(key) is None
    assert once.todos.wait(key, PATIENCE).state == "done"
    assert once.todos.get(f"{key}:lost") is None


def test_no_secret_from_any_step_is_stored_or_logged(module_sandbox, exports, once, key):
    assert finish(once, f"{key}:1", "export", params={"worker": "leak"}).state == "done"
    finish(once, f"{key}:2", "export", params={"worker": "raise"})
    finish(once, f"{key}:3", "ruled", params={"verifier": "raise"})
    finish(once, f"{key}:4", "ruled", params={"rule": "raise"})
    seen = everything_stored(module_sandbox) + exports.worker.output()
    assert "[redacted]" in seen
    assert "hunter22" not in seen
    assert exports.SECRET not in seen


def test_steps_can_be_followed_while_they_run(exports, once, key):
    steps = once._runtime.pipelines.inspection.steps
    with exports.ledger.hold(f"worker:{key}") as gate:
        run = once.todos.add("Export", "planned-export", key, {"verifier": "raise"}).runs[0]
        once.reviews.approve(key, await_review(once, key).version, by="reviewer")
        gate.wait_for_arrival()
        assert [(step.name, step.state) for step in steps(run.id)] == [
            *(("prepare", "finished"), ("planner", "finished"), ("prepare", "finished")),
            *(("worker", "running"), ("verifier", "waiting"), ("validator", "waiting")),
        ]
    once.todos.wait(key, PATIENCE)
    assert [step.state for step in steps(run.id)[-3:]] == ["finished", "failed", "failed"]
    assert "Traceback" in once._runtime.pipelines.inspection.output(key)[0].text
