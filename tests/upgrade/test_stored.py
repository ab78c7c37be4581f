"""What a release stored opens, still stops its duplicates, and goes on under the current code."""

import json
from types import SimpleNamespace

import pytest

import onceproof
from onceproof import KeyConflict, NotApplied, OperationFailed, OutcomeUnknown
from support.programs import needs
from support.repositories import git
from support.waiting import PATIENCE, eventually
from upgrade.calls import call, enqueue_by_sql, receipt
from upgrade.legacy import BACKLOG, CASES, ERRORS, LATER, TODOS, UNDECIDED, Legacy, read_everything
from upgrade.releases import APP, CURRENT
from upgrade.remote import plain

STILL_WAITING = ("pending", "awaiting_review")


@pytest.fixture(scope="module")
def legacy(site, release):
    return Legacy(site, release)


@pytest.fixture(scope="module")
def opened(site, legacy):
    """All that the current code reads after the migration, before any worker has run."""
    CURRENT.migrate(site)
    return plain(read_everything(site.load(APP, migrate=False).once))


@pytest.fixture(scope="module")
def shop(site, opened):
    """The app under the current code, with a worker."""
    CURRENT.worker(site, "celery", LATER, concurrency=4).wait_ready()
    return site.load(APP, migrate=False)


@pytest.fixture
def reaches(shop, legacy):
    def reaches(name, state):
        def look():
            operation = shop.once.operations.get(legacy.keys[name])
            assert operation is not None
            assert operation.state == state, operation
            return operation

        return eventually(look, f"{name} to be {state}")

    return reaches


def as_far_as(then, now):
    """`now`, without the fields that snapshots have gained since `then`."""
    if isinstance(then, SimpleNamespace) and isinstance(now, SimpleNamespace):
        fields = vars(then).items()
        return SimpleNamespace(**{n: as_far_as(value, getattr(now, n)) for n, value in fields})
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [as_far_as(*pair) for pair in zip(then, now, strict=True)]
    return now


def assert_applied_once(site, name):
    """A repeat is harmless only under the same provider key, or if the first was rolled back."""
    case, requests = (CASES | UNDECIDED)[name], site.ledger.entries(name)
    assert len(requests) == case.requests
    assert len({request["provider_key"] for request in requests}) <= 1
    if case.task == "credit":
        assert site.sql("SELECT name FROM credits WHERE name = %s", [name]) == [(name,)]
    if case.task == "ship":
        assert site.ledger.counts(f"{name}#") == {f"{name}#pack": 1, f"{name}#tell": 1}


def test_release_left_every_state_that_it_has(legacy):
    operations, todos = legacy.read["operations"], legacy.read["todos"]
    for name, case in (CASES | UNDECIDED).items():
        assert getattr(operations.get(legacy.keys[name]), "state", None) == case.stored, name
    assert {key: todos[key].state for key in TODOS} == {k: s for k, (_, s) in TODOS.items()}
    assert todos[todos["failed"].follow_up].state == "open"
    assert operations[legacy.keys["in-doubt"]].maybe_applied
    assert 0 < len(legacy.read["events"]) < 1000


@pytest.mark.parametrize("kind", ["operations", "reviews", "todos", "events"])
def test_everything_reads_as_it_did(legacy, opened, kind):
    assert list(opened[kind]) == list(legacy.read[kind])
    for key, then in legacy.read[kind].items():
        assert as_far_as(then, opened[kind][key]) == then


@pytest.mark.parametrize("name", CASES)
def test_operation_goes_on_to_its_ending_with_no_effect_twice(site, legacy, shop, reaches, name):
    case = CASES[name]
    operation = reaches(name, case.ends)
    if case.ends == "succeeded":
        assert operation.result == receipt(name)
        assert shop.answer(legacy.task_ids[name], PATIENCE) == receipt(name)
    assert_applied_once(site, name)


@pytest.mark.parametrize("name", ["succeeded", "from-sql-succeeded"])
def test_get_finds_a_result_that_the_backend_has_lost(site, legacy, shop, name):
    task_id = legacy.task_ids[name]
    assert shop.answer(task_id, PATIENCE) == receipt(name)
    site.redis.delete(f"celery-task-meta-{task_id}")
    assert shop.app.backend.get_task_meta(task_id, cache=False)["result"] == receipt(name)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.stored])
def test_operation_keeps_its_provider_key(site, legacy, reaches, name):
    key, stored = legacy.keys[name], legacy.read["operations"]
    assert reaches(name, CASES[name].ends).idempotency_key == stored[key].idempotency_key
    promised = stored[f"{key}#label" if CASES[name].task == "ship" else key].idempotency_key
    assert {request["provider_key"] for request in site.ledger.entries(name)} <= {promised}


@pytest.mark.parametrize("name", CASES)
def test_operation_still_stops_its_duplicates(site, legacy, shop, reaches, name):
    case = CASES[name]
    reaches(name, case.ends)
    again = shop.once.enqueue(case.call(name))
    assert (again.created, again.key) == (False, legacy.keys[name])
    if case.ends == "succeeded":
        assert shop.delay(case.call(name)).get(timeout=PATIENCE) == receipt(name)
    elif case.ends not in STILL_WAITING:
        with pytest.raises(OutcomeUnknown if case.ends == "outcome_unknown" else OperationFailed):
            shop.delay(case.call(name)).get(timeout=PATIENCE)
    assert_applied_once(site, name)


@pytest.mark.parametrize("name", CASES)
def test_key_still_refuses_other_arguments(site, legacy, shop, reaches, name):
    reaches(name, CASES[name].ends)
    other = CASES[name].call(name).clone(kwargs={"cents": 1})
    with pytest.raises(KeyConflict):
        shop.once.enqueue(other)
    with pytest.raises(KeyConflict):
        shop.delay(other).get(timeout=PATIENCE)
    assert_applied_once(site, name)


def test_default_that_was_left_out_may_be_given(site, shop):
    name = "key-from-default"
    assert shop.by_default.delay(name, copies=1, cents=100).get(timeout=PATIENCE) == receipt(name)
    assert site.ledger.count(name) == 1


@pytest.mark.parametrize("name", ["succeeded", "from-sql-succeeded"])
def test_sql_function_knows_a_stored_key(site, legacy, shop, name):
    assert not enqueue_by_sql(site, call("mail", name), legacy.keys[name])


def test_scheduled_operation_does_not_start_early(site, legacy, shop):
    (request,) = site.ledger.wait_for("due-soon")
    assert request["at"] >= legacy.due_at.timestamp()


def test_backlog_of_a_concurrency_key_takes_turns_in_order(site, reaches):
    for name in ("killed-in-its-turn", *BACKLOG):
        reaches(name, "succeeded")
    turns = [entry["turn"] for entry in site.ledger.entries("turns of acme")]
    assert turns[0] == "killed-in-its-turn begins"
    names = [turn.removesuffix(" begins") for turn in turns[1::2]]
    assert turns[1:] == [f"{name} {edge}" for name in names for edge in ("begins", "ends")]
    assert [name for name in names if name in BACKLOG] == list(BACKLOG)


def test_parked_duplicate_gets_the_receipt(legacy, shop):
    assert shop.answer(legacy.task_ids["parked"], PATIENCE) == receipt("killed-idempotent")


def test_published_message_and_link_are_sent(site, shop):
    assert site.ledger.wait_for("published")[0]["code"] == "current"
    assert site.ledger.wait_for("after enqueued-in-broker")[0]["is_receipt"]


def test_subscriber_goes_on_from_its_cursor(site, legacy, shop):
    site.ledger.wait_for(f"heard of {legacy.keys['cancelled-unheard']}")
    heard = [e for e in site.ledger.entries() if e["name"].startswith("heard of mail:")]
    assert [(entry["name"], entry["code"]) for entry in heard] == [
        ("heard of mail:cancelled", "release"),
        ("heard of mail:cancelled-unheard", "current"),
    ]


def test_reader_goes_on_from_its_cursor(legacy, shop, reaches):
    reaches("killed-idempotent", "succeeded")
    since, key = max(legacy.read["events"]), legacy.keys["killed-idempotent"]
    types = [event.type for event in shop.once.events.list(since=since, key=key)]
    assert types[:3] == ["operation.pending", "operation.running", "operation.succeeded"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((error, getattr(onceproof, error)) for error in ERRORS),
        ("conflict", KeyConflict),
        ("failed", NotApplied),
        ("unknown", OutcomeUnknown),
        ("duplicate-of-cancelled", OperationFailed),
    ],
)
def test_error_in_the_result_backend_keeps_its_type(legacy, shop, name, kind):
    with pytest.raises(kind) as raised:
        shop.answer(legacy.task_ids[name], PATIENCE)
    assert raised.type is kind
    if name in ERRORS:
        assert str(raised.value) == "as it was raised"
    if name == "duplicate-of-cancelled":
        assert raised.value.state == "cancelled"


def test_token_still_approves_its_review(site, legacy, shop, reaches):
    shop.once.reviews.decide(legacy.tokens.approve, by="reviewer")
    reaches("to-approve", "succeeded")
    assert_applied_once(site, "to-approve")


def test_unknown_can_be_resolved(site, legacy, shop, reaches):
    unknown = reaches("to-resolve", "outcome_unknown")
    shop.once.operations.resolve(unknown, "applied", by="on-call", result="by phone")
    duplicate = shop.delay(UNDECIDED["to-resolve"].call("to-resolve"))
    assert duplicate.get(timeout=PATIENCE) == "by phone"
    assert_applied_once(site, "to-resolve")


def test_unknown_runs_again_under_its_provider_key(site, legacy, shop, reaches):
    unknown = reaches("to-run-again", "outcome_unknown")
    shop.once.operations.resolve(unknown, "run_again", by="on-call")
    reaches("to-run-again", "succeeded")
    assert_applied_once(site, "to-run-again")


def test_refused_operation_is_retried_under_a_new_provider_key(site, legacy, shop, reaches):
    refused = legacy.read["operations"][legacy.keys["to-retry"]]
    shop.retry(refused.key)
    assert reaches("to-retry", "succeeded").idempotency_key != refused.idempotency_key
    assert_applied_once(site, "to-retry")


def test_command_line_tells_a_stored_story(site, legacy, shop):
    key = legacy.keys["succeeded-steps"]
    shown = site.run("celery", "-A", APP, "onceproof", "ops", "show", key, "--json")
    assert shown.returncode == 0, shown.stderr
    story = json.loads(shown.stdout)
    assert story["idempotency_key"] == legacy.read["operations"][key].idempotency_key
    assert [step["state"] for step in story["steps"]] == ["succeeded"] * 3


@pytest.mark.parametrize(("key", "requests"), [("killed", 2), ("not-begun", 1)])
def test_running_todo_gets_done(site, shop, key, requests):
    todo = shop.once.todos.wait(key, timeout=PATIENCE)
    assert (todo.state, len(todo.runs)) == ("done", 1)
    work = site.ledger.entries(f"work on {key}")
    assert (len(work), len({request["provider_key"] for request in work})) == (requests, 1)


def test_stored_plan_is_what_the_workers_get(site, shop):
    shop.once.reviews.approve("in-review", 1, by="reviewer")
    todo = shop.once.todos.wait("in-review", timeout=PATIENCE)
    assert todo.state == "done"
    assert "Export every row." in [evidence.summary for evidence in todo.runs[0].evidence]
    assert (site.ledger.count("plan of in-review"), site.ledger.count("work on in-review")) == (
        1,
        1,
    )


@needs("bwrap")
def test_todo_of_a_pipeline_file_goes_on_in_its_repository(legacy, shop):
    shop.once.reviews.approve("fix-in-review", 1, by="reviewer")
    todo = shop.once.todos.wait("fix-in-review", timeout=PATIENCE)
    assert todo.state == "done", todo.comments
    (run,) = todo.runs
    assert run.base_commit == legacy.read["todos"]["fix-in-review"].runs[0].base_commit
    assert "a + b" in git(legacy.repository, "show", f"{run.branch}:calc.py")


def test_follow_up_can_be_started(site, legacy, shop):
    key = legacy.read["todos"]["failed"].follow_up
    shop.once.todos.start(key)
    todo = shop.once.todos.wait(key, timeout=PATIENCE)
    assert (todo.state, todo.follows) == ("failed", "failed")
    assert "has rows" in str(todo.runs[0].verdict)
    assert site.ledger.count(f"work on {key}") == 1


@pytest.mark.parametrize("key", ["done", "failed", "denied", "cancelled", "expired", "fix-done"])
def test_ended_todo_stays_as_it_is_when_added_again(site, legacy, shop, key):
    then = legacy.read["todos"][key]
    again = shop.once.todos.add(
        then.title, then.pipeline, key=key, params=then.params, body=then.body
    )
    assert again.id == then.id
    assert as_far_as(then, plain(shop.once.todos.get(key))) == then
    assert "current" not in [entry["code"] for entry in site.ledger.entries(f"work on {key}")]
