import pytest
from sqlalchemy.orm import Session

from onceproof import InvalidCall, KeyConflict, NotFound, OperationFailed, StaleDecision
from onceproof.jobs.admin import retention
from support.commands import Commands
from support.todos import everything_stored
from support.waiting import PATIENCE, eventually

FORGOTTEN = {"onceproof_omitted": "it was forgotten"}
PRUNED = {"onceproof_omitted": "it was pruned"}


@pytest.fixture(scope="module")
def clinic(module_sandbox):
    clinic = module_sandbox.load("apps.clinic")
    module_sandbox.worker("apps.clinic")
    return clinic


@pytest.fixture
def idle(sandbox):
    """No worker: calls are direct."""
    return sandbox.load("apps.clinic")


def move_clock(sandbox, days):
    sandbox.sql(
        "CREATE OR REPLACE FUNCTION {schema}.clock() RETURNS timestamptz LANGUAGE sql STABLE "
        f"AS $$ SELECT statement_timestamp() + interval '{days} days' $$"
    )


def call(task, *args):
    return task.apply(args).result


def test_forget_erases_everywhere_and_the_key_stays_used(clinic, module_sandbox):
    callers = [clinic.treat.delay(1, "measles"), clinic.treat.delay(1, "measles")]
    assert [caller.get(timeout=PATIENCE) for caller in callers] == ["treated measles"] * 2
    assert "measles" in everything_stored(module_sandbox)

    forgotten = clinic.once.operations.forget("treat:1", by="on-call")

    assert (forgotten.state, forgotten.args, forgotten.result) == ("succeeded", [], FORGOTTEN)
    assert "measles" not in everything_stored(module_sandbox)
    assert [
        clinic.app.backend.get_task_meta(each.id, cache=False)["result"] for each in callers
    ] == [FORGOTTEN] * 2
    assert clinic.treat.delay(1, "measles").get(timeout=PATIENCE) == FORGOTTEN
    with pytest.raises(KeyConflict):
        clinic.treat.delay(1, "a cold").get(timeout=PATIENCE)
    assert clinic.ledger.count("treat:1") == 1


def test_forget_erases_errors_from_events_subscribers_and_the_kept_message(clinic, module_sandbox):
    caller = clinic.treat.delay(2, "mumps", "refused")
    assert "mumps" in str(caller.get(timeout=PATIENCE, propagate=False))
    [told] = eventually(
        lambda: clinic.once.operations.list(task=clinic.notice.name, state="succeeded"), "a notice"
    )
    assert "mumps" in told.result

    forgotten = clinic.once.operations.forget("treat:2")

    assert "mumps" not in everything_stored(module_sandbox)
    with pytest.raises(OperationFailed, match="forgotten"):
        clinic.app.AsyncResult(caller.id).get(timeout=PATIENCE)
    with pytest.raises(InvalidCall, match="erased"):
        clinic.once.operations.retry(forgotten)


def test_forget_erases_steps_and_reviews(clinic, module_sandbox):
    clinic.once.enqueue(clinic.operate.s(3, "gallstones"))
    eventually(lambda: clinic.once.reviews.get("operate:3"), "the review")
    clinic.once.reviews.approve("operate:3", 1, by="on-call")
    clinic.once.operations.wait("operate:3", PATIENCE)
    with pytest.raises(InvalidCall, match="Forget its parent"):
        clinic.once.operations.forget("operate:3#cut")

    Commands(clinic)("ops forget operate:3")

    assert "gallstones" not in everything_stored(module_sandbox)
    assert clinic.once.reviews.get("operate:3").state == "approved"


def test_forgotten_message_that_is_still_owed_carries_its_outcome_on(clinic, module_sandbox):
    once, signature = clinic.once, clinic.treat.s(4, "rubella", "unsure")
    signature.link(clinic.follow.si("discharged"))
    once.enqueue(signature)
    unknown = once.operations.wait("treat:4", PATIENCE)
    with Session(once._runtime.database.engine) as session, session.begin():
        once.operations.resolve(unknown, "applied", "on-call", "cured rubella", session=session)
        once.operations.forget("treat:4", session=session)
    assert "rubella" not in str(module_sandbox.sql("SELECT * FROM {schema}.outbox"))
    clinic.ledger.wait_for("followed")
    assert clinic.ledger.entries("followed")[0]["value"] == "discharged"
    assert clinic.app.AsyncResult(unknown.task_id).get(PATIENCE) == FORGOTTEN


def test_forget_refuses_unfinished_work(idle):
    idle.once.enqueue(idle.treat.s(1, "measles"))
    call(idle.treat, 2, "mumps", "unsure")
    for key in ("treat:1", "treat:2"):
        before = idle.once.operations.get(key)
        with pytest.raises(StaleDecision, match="has not ended"):
            idle.once.operations.forget(key)
        assert idle.once.operations.get(key) == before
    with pytest.raises(NotFound):
        idle.once.operations.forget("treat:3")


def test_forget_rolls_back_with_the_callers_transaction(idle):
    call(idle.treat, 1, "measles")
    with Session(idle.once._runtime.database.engine) as session:
        idle.once.operations.forget("treat:1", session=session)
        session.rollback()
    assert idle.once.operations.get("treat:1").result == "treated measles"


def test_prune_erases_only_what_ended_long_ago_and_no_key_runs_again(idle, sandbox, monkeypatch):
    monkeypatch.setattr(retention, "_BATCH", 2)
    once, run = idle.once, Commands(idle)
    once.enqueue(idle.treat.s("waiting", "a cold"))
    call(idle.treat, "unknown", "a rash", "unsure")
    call(idle.treat, "settled late", "a cough", "unsure")
    once.enqueue(idle.treat.s("unanswered", "a sprain"))
    once.operations.cancel("treat:unanswered")
    for patient in range(5):
        call(idle.treat, patient, "measles")
    move_clock(sandbox, 40)
    once.operations.resolve(once.operations.get("treat:settled late"), "applied", "on-call")
    call(idle.treat, "recent", "a fever")
    spared = [
        f"treat:{name}" for name in ("waiting", "unknown", "settled late", "unanswered", "recent")
    ]

    def picture():
        return [(once.operations.get(key), once.events.list(key=key)) for key in spared]

    before = picture()
    assert run.json("prune --dry-run")["selected"] == 5
    run("prune", answer="n\n", status=1)
    assert once.operations.get("treat:0").args == [0, "measles"]

    done = run.json("prune --yes")

    # Two events each, and one more for the first: after failures, a call is recorded as pending.
    assert (done["operations_erased"], done["events_deleted"], done["keys_dropped"]) == (5, 11, 0)
    assert "measles" not in everything_stored(sandbox)
    assert picture() == before
    assert call(idle.treat, 0, "measles") == PRUNED
    assert idle.ledger.count("treat:0") == 1

    move_clock(sandbox, 80)
    run("prune --yes")
    assert once.operations.get("treat:recent").result == PRUNED


def test_prune_keeps_events_that_a_subscriber_has_yet_to_get(idle, sandbox):
    call(idle.treat, 1, "mumps", "refused")
    move_clock(sandbox, 40)
    Commands(idle)("prune --yes")
    assert [event.type for event in idle.once.events.list()] == ["operation.failed"]
    assert sandbox.sql("SELECT count(*) FROM {schema}.outbox") == [(0,)]


def test_prune_passes_over_a_locked_row_and_takes_it_next_time(idle, sandbox):
    for patient in (1, 2):
        call(idle.treat, patient, "measles")
    run = Commands(idle)
    with idle.once._runtime.database.engine.begin() as other:
        other.exec_driver_sql(
            f"SELECT FROM {sandbox.schema}.operations WHERE key = 'treat:1' FOR UPDATE"
        )
        assert run.json("prune --older-than 0s --yes")["operations_erased"] == 1
    assert run.json("prune --older-than 0s --yes")["operations_erased"] == 1


def test_only_dropping_keys_lets_one_run_again(idle, sandbox):
    call(idle.treat, 1, "measles")
    call(idle.treat, 2, "mumps", "unsure")
    run = Commands(idle)
    run("prune --older-than 0s --yes")
    dropping = run("prune --older-than 0s --drop-keys", answer="y\n")
    assert "will run again" in dropping.stdout
    assert [each.key for each in idle.once.operations.list()] == ["treat:2"]
    assert call(idle.treat, 1, "measles") == "treated measles"
    assert idle.ledger.count("treat:1") == 2


def test_workers_prune_by_themselves_only_with_the_setting(sandbox):
    clinic = sandbox.load("apps.clinic")
    assert "prune" not in [chore.name for chore in clinic.once._runtime.chores("a worker")]
    sandbox.worker("apps.clinic", env={"ONCEPROOF_PRUNE_AFTER": "0.5"})
    clinic.once.enqueue(clinic.treat.s(1, "measles"))
    eventually(lambda: clinic.once.operations.get("treat:1").result == PRUNED, "the pruning")
    assert clinic.treat.delay(1, "measles").get(timeout=PATIENCE) == PRUNED
    assert clinic.ledger.count("treat:1") == 1
