from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from support.waiting import PATIENCE, eventually


def caught_up(sandbox, app):
    """Every event so far has been looked at, and every delivery has run."""
    latest = app.once._runtime.events.latest_cursor()
    behind = sandbox.sql("SELECT 1 FROM {schema}.subscriptions WHERE position < %s", [latest])
    return not behind and not sandbox.sql("SELECT 1 FROM {schema}.outbox")


def test_each_event_from_now_on_is_delivered_once_and_never_the_subscribers_own(sandbox):
    sandbox.load("apps.subscribers").work("before")
    sandbox.env["AUDITS"] = "1"
    app = sandbox.load("apps.subscribers")
    app.once.enqueue_many([app.work.s(n) for n in range(40)])
    sandbox.workers(2, "apps.subscribers")
    eventually(lambda: len(app.ledger.counts("audited ")) >= 40 and caught_up(sandbox, app), "all")
    assert app.ledger.counts("audited ") == {f"audited work:{n}": 1 for n in range(40)}
    [entry] = app.ledger.entries("audited work:0")
    assert entry["event"].keys() == {"cursor", "type", "key", "at", "data"}


def test_a_subscription_made_at_run_time_sees_a_late_commit_and_one_taken_out_of_the_code_ends(
    sandbox,
):
    app = sandbox.load("apps.subscribers")
    old = sandbox.worker("apps.subscribers", env={"AUDITS": "1"})
    eventually(
        lambda: sandbox.sql("SELECT 1 FROM {schema}.subscriptions WHERE in_worker_code"), "it"
    )
    old.kill()
    sandbox.worker("apps.subscribers")
    app.once.events.subscribe("operation.pending", app.tell)

    engine = create_engine(sandbox.database_url.replace("://", "+psycopg://", 1))
    with Session(engine) as session, session.begin():
        app.once.enqueue(app.work.s("late"), session=session)
        app.once.enqueue(app.work.s("early"))
        app.ledger.wait_for("told work:early")
    engine.dispose()
    assert app.once.operations.wait("told:work:late", PATIENCE).state == "succeeded"
    assert app.ledger.counts("") == {"told work:early": 1, "told work:late": 1}
    left = "SELECT type FROM {schema}.subscriptions"
    eventually(lambda: sandbox.sql(left) == [("operation.pending",)], "the other one's end")
