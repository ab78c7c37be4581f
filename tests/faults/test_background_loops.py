"""The relay and the sweeper outlast each other's deaths, bad rows, old workers and forks."""

import pytest
from celery import Celery

from onceproof import Onceproof, SetupError
from support.scene import APP
from support.waiting import eventually


def test_sweeper_that_is_killed_in_mid_pass_is_followed_by_another(scene):
    doomed = scene.worker("threads", 3, args=["-Q", "work"], wait=False)
    sweeper, heir = scene.sandbox.workers(2, APP)
    doomed.wait_ready()
    heir.freeze()
    calls = []
    for key in ("first", "second", "third"):
        gate = scene.hold("after", key)
        calls.append(scene.enqueue("at_most_once", key, queue="work"))
        gate.wait_for_arrival()
    scene.sandbox.sql("""
        CREATE SEQUENCE given_up;
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('given_up') = 2 THEN PERFORM pg_sleep(600); END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER stall BEFORE UPDATE ON {schema}.operations FOR EACH ROW
            WHEN (NEW.state = 'outcome_unknown') EXECUTE FUNCTION stall()
    """)
    doomed.kill()
    stalled = """SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'PgSleep'"""
    [(backend,)] = eventually(lambda: scene.sandbox.sql(stalled), "the sweeper's second row")
    sweeper.kill()
    scene.sandbox.sql("SELECT pg_terminate_backend(%s)", [backend])
    assert sorted(call.operation.state for call in calls) == ["outcome_unknown", *["running"] * 2]
    heir.thaw()
    scene.app.control.add_consumer("work", destination=[heir.hostname])
    for call in calls:
        call.ends("outcome_unknown", [1])
        assert scene.events(call.key).count("outcome_unknown") == 1


def test_row_that_cannot_be_published_holds_up_no_other(scene):
    scene.sandbox.redis.set("clogged", "not a list")
    unreadable = scene.enqueue("at_most_once", "unreadable")
    clogged = scene.enqueue("at_most_once", "clogged", queue="clogged")
    miscounted = scene.enqueue("at_most_once", "miscounted", queue="clogged")
    lost = scene.enqueue("at_most_once", "lost")
    others = [scene.enqueue("at_most_once", f"other:{number}") for number in range(3)]
    scene.sandbox.sql("""
        UPDATE {schema}.outbox SET envelope = 'x' || envelope WHERE key = 'unreadable';
        UPDATE {schema}.outbox SET state = 'sent' WHERE key IN ('miscounted', 'lost')
    """)
    worker = scene.worker()
    for call in (*others, lost):
        call.ends("succeeded", [1])
    refused = "SELECT key FROM {schema}.outbox WHERE failures > 0 AND error IS NOT NULL ORDER BY id"
    assert scene.sandbox.sql(refused)[:2] == [("unreadable",), ("clogged",)]

    scene.sandbox.redis.delete("clogged")
    scene.sandbox.sql("UPDATE {schema}.outbox SET envelope = ltrim(envelope, 'x')")
    scene.app.control.add_consumer("clogged", destination=[worker.hostname])
    for call in (unreadable, clogged, miscounted):
        call.ends("succeeded", [1])


def test_old_worker_leaves_what_it_cannot_run_and_tells_the_caller_nothing_untrue(scene):
    old = scene.worker()
    call = scene.enqueue("novelty", "new feature")
    eventually(lambda: old.output().count("has no task 'novelty'") >= 2, "a second delivery")
    assert (call.operation.state, call.celery_state) == ("pending", "PENDING")

    # A sender without the task's code cannot see that the task has no guard.
    unguarded = scene.enqueue("novelty", "unguarded", countdown=600)
    scene.sandbox.sql("""
        UPDATE {schema}.operations SET task = 'plain' WHERE key = 'unguarded';
        UPDATE {schema}.outbox SET task = 'plain', since = now() WHERE key = 'unguarded'
    """)
    unguarded.ends("failed", [])
    assert "has no guard" in unguarded.operation.error

    old.begin_warm_stop()
    scene.worker(env={"NEW_RELEASE": "1"})
    call.ends("succeeded", [1])


def test_copies_that_wait_in_a_busy_worker_send_one_follower(scene):
    worker = scene.worker("prefork", 1)
    with scene.hold("before", "slow") as gate:
        scene.enqueue("at_most_once", "slow")
        gate.wait_for_arrival()
        call = scene.enqueue("at_most_once", "prefetched")
        received = f"{call.task_id}] received"
        call.wait_for_message("taken")
        worker.wait_for_log(received)
        scene.sandbox.sql("UPDATE {schema}.outbox SET state = 'due' WHERE key = 'prefetched'")
        eventually(lambda: worker.output().count(received) >= 2, "the relay to send it again")
    call.ends("succeeded", [1])
    for marker in ("behind the copies", "behind their followers"):
        scene.enqueue("at_most_once", marker).ends("succeeded", [1])
    assert call.followers == 1


def test_slow_backlog_is_not_sent_again(scene):
    scene.worker()
    calls = scene.enqueue_batch("at_most_once", [f"waiting:{n}" for n in range(20)], "unheard")
    calls[-1].wait_for_message("sent")
    scene.wait_for_searches(7)
    assert scene.sandbox.redis.llen("unheard") == len(calls)

    scene.sandbox.redis.flushdb()
    eventually(lambda: scene.sandbox.redis.llen("unheard") == len(calls), "the second publish")


def test_forked_child_inherits_no_lock_and_uses_no_connection_of_its_parent(scene):
    worker = scene.sandbox.worker(
        "apps.forking", pool="prefork", concurrency=1, args=["--max-tasks-per-child=1"]
    )
    for number in range(6):
        scene.once.enqueue(scene.app.signature("inspect_child"), key=f"child:{number}")
    children = scene.ledger.wait_for("child", 6)
    assert len({child["pid"] for child in children}) == 6
    assert [child["lock_is_free"] for child in children] == [True] * 6
    parents = scene.ledger.entries("parent")
    assert parents
    for connection in ("postgres", "redis"):
        used = {child[connection] for child in children}
        assert len(used - {parent[connection] for parent in parents}) == 6
    assert "and will keep trying" not in worker.output()


@pytest.mark.parametrize("lease_ttl", [0, None, -1, float("nan"), float("inf"), True])
def test_lease_that_cannot_work_is_refused(lease_ttl):
    with pytest.raises(SetupError, match="lease_ttl"):
        Onceproof(Celery(set_as_current=False), lease_ttl=lease_ttl)


def test_worker_with_a_lease_of_zero_does_not_start(sandbox):
    ended = sandbox.run("celery", "-A", APP, "worker", env={"ONCEPROOF_LEASE_TTL": 0})
    assert ended.returncode != 0
    assert "ONCEPROOF_LEASE_TTL" in ended.stderr
