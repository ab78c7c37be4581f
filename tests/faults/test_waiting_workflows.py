"""A waiting workflow holds nothing, so it outlasts the loss of every process and of Redis."""

from datetime import timedelta

from support.waiting import PATIENCE, eventually

APP = "apps.patient"


def test_waiting_workflows_hold_nothing_and_outlast_every_restart(private_sandbox):
    sandbox = private_sandbox
    sandbox.env["ONCEPROOF_LEASE_TTL"] = "2"
    tasks = sandbox.load(APP)
    operations, ledger = tasks.once.operations, sandbox.ledger
    worker = sandbox.worker(APP)  # it has one slot, which none of them may keep
    ways = ("signal", "time-out", "sleep", "retry", "cancel")
    results = {way: tasks.order.delay(way) for way in ways}

    def all_wait():
        is_waiting = "parent IS NULL AND due_at > now() + '1 hour'"
        query = f"SELECT count(*) FROM {{schema}}.operations WHERE {is_waiting}"
        return sandbox.sql(query) == [(len(ways),)]

    def held_in_redis():
        patterns = ("*:lease:*", "celery", "unacked*")
        return [name for pattern in patterns for name in sandbox.redis.keys(pattern)]

    eventually(all_wait, "every workflow to wait")
    eventually(lambda: held_in_redis() == [], "Redis to hold no message and no lease")
    assert sandbox.sql("SELECT DISTINCT state FROM {schema}.outbox") == [("due",)]

    worker.kill()
    sandbox.redis.flushall()
    sandbox.postgres_server.restart(crash=True)
    assert eventually(lambda: operations.get("signal")).state == "pending"
    assert operations.signal("signal", "paid", "at noon")
    operations.cancel("cancel")
    sandbox.worker(APP)
    assert results["signal"].get(timeout=PATIENCE) == "at noon"
    assert operations.wait("cancel", PATIENCE).state == "aborted"
    assert {operations.get(way).state for way in ("time-out", "sleep", "retry")} == {"pending"}

    sandbox.sql(
        "CREATE OR REPLACE FUNCTION {schema}.clock() RETURNS timestamptz LANGUAGE sql STABLE"
        f" AS $$ SELECT statement_timestamp() + '{tasks.LONG + timedelta(hours=1)}' $$"
    )
    states = {way: operations.wait(way, PATIENCE).state for way in ("time-out", "sleep", "retry")}
    assert states == {"time-out": "aborted", "sleep": "succeeded", "retry": "succeeded"}
    for way in ways:
        last = "reserve#undo" if way in ("time-out", "cancel") else "ship"
        assert ledger.counts(f"{way}#") == {f"{way}#reserve": 1, f"{way}#{last}": 1}
