"""A job that travels in a pack is like one that travels alone, but for its speed."""

import itertools
import os
import re
import signal
import threading
from collections import defaultdict
from contextlib import closing, contextmanager

import pytest
from celery.exceptions import TaskRevokedError

from onceproof.jobs.execution.pack import Member, Pack
from support.packs import ended, send, until_it_happens
from support.waiting import eventually

SCRIPTS = ("ok", "ok", "refused", "ok", "retry", "ok")


@pytest.fixture(scope="module")
def site(module_sandbox):
    site = module_sandbox.load("apps.packed")
    site.worker = module_sandbox.worker("apps.packed", pool="prefork", concurrency=2, args=["-E"])
    site.sql = module_sandbox.sql
    return site


def states(site, made):
    """Unlike `wait`, this takes an unknown outcome for an end."""

    def read():
        found = [str(site.once.operations.get(one.key).state) for one in made]
        return {"pending", "running"}.isdisjoint(found) and found

    return eventually(read, "every operation to end")


def passes(sql, made):
    """In how many passes through the guard the last attempts were claimed."""
    query = "SELECT count(DISTINCT claim) FROM {schema}.operations WHERE key = ANY(%s)"
    return sql(query, [[one.key for one in made]])[0][0]


def until_packed(sql, run):
    until_it_happens(lambda prefix: passes(sql, made := run(prefix)) < len(made), "a whole pack")


@contextmanager
def hearing(app):
    heard = defaultdict(list)
    with app.connection() as connection:
        receiver = app.events.Receiver(
            connection, handlers={"*": lambda event: heard[event.get("uuid")].append(event)}
        )
        thread = threading.Thread(target=receiver.capture, daemon=True)
        thread.start()
        eventually(lambda: app.control.broadcast("heartbeat") or heard, "the receiver to listen")
        try:
            yield heard
        finally:
            receiver.should_stop = True
            thread.join()


def test_signals_events_results_and_log_lines_are_those_of_a_lone_job(site):
    def story(made, heard):
        return [story_of(*each, heard) for each in zip(made, SCRIPTS, strict=True)]

    def story_of(one, script, heard):
        """In no order, since a retry may overtake the end of its first delivery."""
        result, events = site.app.AsyncResult(one.task_id), heard[one.task_id]
        result.get(60, propagate=False)
        deliveries = 2 if script == "retry" else 1
        endings = {"task-succeeded", "task-failed", "task-retried"}

        def signals():
            return sorted(entry["signal"] for entry in site.ledger.entries(f"signal {one.task_id}"))

        eventually(lambda: sum(e["type"] in endings for e in events) == deliveries, "its events")
        return (
            result.state,
            str(result.result),
            # A slow machine may hand a member back, and it is then received again.
            ("received" in signals(), [name for name in signals() if name != "received"]),
            (events[0]["type"], events[0]["args"]),
            sorted((e["type"], sorted(e)) for e in events if e["type"] != "task-received"),
            set(re.findall(rf"Task \w+\[{one.task_id}\] (\w+)", site.worker.output())),
            [(it["retries"], it["headers"]) for it in site.ledger.entries(one.key)],
        )

    with hearing(site.app) as heard:

        def compare(prefix):
            lone = story(send(site, site.alone, f"same{prefix}", SCRIPTS), heard)
            made = send(site, site.together, f"same{prefix}", SCRIPTS)
            assert story(made, heard) == lone
            return made

        until_packed(site.sql, compare)
    assert {event.get("name") for events in heard.values() for event in events} == {
        None,
        "alone",
        "together",
    }


def test_the_apps_signal_receivers_find_the_receipt_and_the_result(site):
    def run(prefix):
        made = send(site, site.together, f"seen{prefix}", ["ok"] * 3)
        seen = [site.ledger.wait_for(f"found {one.key}")[0]["states"] for one in made]
        assert seen == [["succeeded", "SUCCESS"]] * 3
        return made

    until_packed(site.sql, run)


def test_a_result_is_stored_and_published_as_celery_would(site, module_sandbox):
    backend, redis = site.app.backend, module_sandbox.redis
    with redis.pubsub() as listener:
        listener.subscribe(key := backend.get_key_for_task("ours"))
        assert listener.get_message(timeout=60)["type"] == "subscribe"
        site.alone.apply_async(["stored"], task_id="ours")
        published = listener.get_message(timeout=60)["data"]
    backend.mark_as_done("theirs", "stored")
    ours, theirs = (
        backend.decode(redis.get(backend.get_key_for_task(it))) for it in ("ours", "theirs")
    )
    assert backend.decode(published) == ours
    assert ours == {**theirs, "task_id": "ours", "children": [], "date_done": ours["date_done"]}
    assert 0 < redis.ttl(key) <= backend.expires


def test_a_success_that_is_stored_under_the_id_already_stands(site):
    site.app.backend.mark_as_done("reused", "earlier")
    site.alone.apply_async(["later"], task_id="reused")
    eventually(lambda: site.ledger.count("signal reused") == 4, "its last signal")
    assert site.app.backend.get_task_meta("reused", cache=False)["result"] == "earlier"


def test_a_member_is_claimed_in_the_commit_of_the_receipt_before_it(site):
    rounds = itertools.count()
    query = "SELECT state, xmin::text FROM {schema}.operations WHERE key = %s"

    def shares_a_commit():
        prefix = f"commit{next(rounds)}-"
        with site.ledger.hold(f"before together:{prefix}1") as gate:
            made = send(site, site.together, prefix, ["ok"] * 3)
            gate.wait_for_arrival()
            [receipt], [claim], [rest] = (site.sql(query, [one.key]) for one in made)
        ended(site, made)
        assert claim[1] != rest[1]
        return (receipt, claim) == (("succeeded", claim[1]), ("running", claim[1]))

    eventually(shares_a_commit, "a pack that is quick enough")


@pytest.mark.parametrize("task", ["together", "repeatable"])
def test_a_member_that_kills_its_process_costs_the_others_nothing(site, task):
    made = send(site, getattr(site, task), "kill", ["ok", "ok", "die", "ok", "ok"])
    assert states(site, made) == ["succeeded"] * 2 + ["outcome_unknown"] + ["succeeded"] * 2
    found = [site.once.operations.get(one.key) for one in made]
    assert [(one.attempt, site.ledger.count(one.key)) for one in found] == [(1, 1)] * 5
    assert site.app.AsyncResult(made[1].task_id).get(60) == "kill1"


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("moment", ["answered", "reached"])
def test_a_kill_between_two_bodies_makes_none_unknown(site, moment, is_late):
    with site.ledger.hold(f"{moment} together:{moment}{is_late}1", first=1) as gate:
        made = send(site, site.together, f"{moment}{is_late}", ["ok"] * 4)
        pid = gate.wait_for_arrival()
        if is_late:  # the rest have been handed back by then
            ended(site, made[3:])
        os.kill(pid, signal.SIGKILL)
    assert states(site, made) == ["succeeded"] * 4
    assert [[it["retries"] for it in site.ledger.entries(one.key)] for one in made] == [[0]] * 4


def test_the_rest_do_not_wait_for_a_slow_member_which_shows_as_active(site):
    with site.ledger.hold("before together:slow1") as gate:
        made = send(site, site.together, "slow", ["ok"] * 5)
        pid = gate.wait_for_arrival()
        assert [one.attempt for one in ended(site, made[2:])] == [1] * 3
        inspect = site.app.control.inspect([site.worker.hostname], timeout=60)

        def active():
            return [(it["id"], it["worker_pid"]) for it in inspect.active()[site.worker.hostname]]

        eventually(lambda: active() == [(made[1].task_id, pid)], "only the slow one to be active")
    assert states(site, made) == ["succeeded"] * 5
    assert [site.ledger.count(one.key) for one in made] == [1] * 5


def test_revoking_ends_that_member_alone(site):
    with site.ledger.hold("before in_turn:revoke/1") as gate:
        made = send(site, site.in_turn, "revoke/", ["ok"] * 5)
        gate.wait_for_arrival()
        site.app.control.revoke(made[3].task_id, reply=True, limit=1, timeout=60)
        site.app.control.revoke(made[1].task_id, terminate=True)
        assert states(site, made) == [
            *("succeeded", "outcome_unknown", "succeeded", "cancelled", "succeeded")
        ]
    with pytest.raises(TaskRevokedError):
        site.app.AsyncResult(made[3].task_id).get(60)
    assert [site.ledger.count(one.key) for one in made] == [1, 0, 1, 0, 1]


def test_time_limits_are_each_members_own(site):
    hard = send(site, site.limited, "limit", ["ok", "hang", "ok"])
    soft = send(site, site.softly_limited, "limit", ["ok", "hang", "ok"])
    assert states(site, hard) == ["succeeded", "outcome_unknown", "succeeded"]
    site.worker.wait_for_log(f"[{hard[1].task_id}] was cut off: it passed its time limit")
    site.worker.wait_for_log("Soft time limit (3s) exceeded for softly_limited[")
    assert "Pool callback raised" not in site.worker.output()
    assert [type(one.result) for one in ended(site, soft)] == [str, float, str]


def test_a_concurrency_keys_line_travels_together_and_keeps_its_order(site):
    calls = [site.in_turn.s(f"{key}/{n}") for n in range(25) for key in "ab"]
    made = site.once.enqueue_many(calls)
    ended(site, made)
    applied = [entry["name"] for entry in site.ledger.entries()]
    for key in "ab":
        line = [f"in_turn:{key}/{n}" for n in range(25)]
        assert [name for name in applied if name in line] == line
    assert passes(site.sql, made) < len(made)


@pytest.mark.parametrize("obstacle", ["slow", "pause"])
def test_a_concurrency_keys_line_is_packed_again_after_it_has_had_to_wait(site, obstacle):
    names = [f"{obstacle}/{n}" for n in range(10)]
    in_flight = "SELECT 1 FROM {schema}.outbox WHERE key = %s AND state IN ('sent', 'taken', 'due')"
    with site.ledger.hold(f"before in_turn:{names[0]}") as gate:
        made = site.once.enqueue_many([site.in_turn.s(name) for name in names])
        gate.wait_for_arrival()
        if obstacle == "pause":
            site.once.operations.pause(site.in_turn, by="a test")
        else:
            eventually(lambda: not site.sql(in_flight, [made[-1].key]), "the rest to be parked")
    if obstacle == "pause":
        eventually(lambda: not site.sql(in_flight, [made[-1].key]), "the rest to wait")
        site.once.operations.resume(site.in_turn, by="a test")
    ended(site, made)
    line = [one.key for one in made]
    assert [entry["name"] for entry in site.ledger.entries() if entry["name"] in line] == line
    assert passes(site.sql, made) < len(made)


def test_only_a_backlog_of_a_task_that_was_seen_quick_is_packed(site):
    first = send(site, site.unasked, "unseen", ["ok"] * 20)
    ended(site, first)
    assert passes(site.sql, first) == 20
    pace = "UPDATE {schema}.paces SET seconds = %s WHERE task = 'unasked' RETURNING 1"
    eventually(lambda: site.sql(pace, [0.001]), "the worker to report the pace")
    rounds = iter(range(10_000))

    def is_packed(count):
        site.sql(pace, [0.001])
        made = send(site, site.unasked, f"round{next(rounds)}-", ["ok"] * count)
        ended(site, made)
        return passes(site.sql, made) < count

    eventually(lambda: is_packed(20), "a backlog to be packed")
    assert not is_packed(5)


@pytest.mark.parametrize("pool", ["solo", "threads", "gevent"])
def test_other_pools_run_packs_and_a_hook_that_kills_costs_nothing(sandbox, pool):
    site = sandbox.load("apps.packed")
    worker = sandbox.worker("apps.packed", pool=pool, concurrency=2)

    def run(prefix):
        made = send(site, site.together, prefix, SCRIPTS)
        assert states(site, made) == [
            "failed" if it == "refused" else "succeeded" for it in SCRIPTS
        ]
        return made

    until_packed(sandbox.sql, run)
    if pool == "solo":
        made = site.once.enqueue_many([site.hooked.s(n) for n in range(5)])
        worker.wait_exit()
        assert [str(site.once.operations.get(one.key).state) for one in made] == [
            *["succeeded"] * 3,
            *["pending"] * 2,
        ]


def test_a_workers_own_time_limit_and_rate_limit_hold_for_each_member(sandbox):
    site = sandbox.load("apps.packed")
    worker = sandbox.worker("apps.packed", pool="prefork", args=["--soft-time-limit=3"])
    ended(site, send(site, site.together, "limit", ["ok", "hang", "ok"]))
    worker.wait_for_log("Soft time limit (3.0s) exceeded for together[")
    site.app.control.rate_limit("together", "50/s", reply=True, limit=1, timeout=60)
    made = send(site, site.together, "rated", ["ok"] * 4)
    ended(site, made)
    assert passes(sandbox.sql, made) == 4


def test_leases_that_have_aged_are_taken_again_down_to_the_last(site):
    guard = site.once._runtime.guard
    members = [Member(f"together:aged{n}", str(n), [n], {}) for n in range(2)]
    shared = guard.attempts, guard.claims, guard.heartbeats.get(), site.together._definition
    with closing(Pack(*shared, members, "token", lambda: True)) as pack:
        for member in members:
            pack._unbegun.since -= guard.claims.ttl
            hold = pack.hold(member.key)
            assert hold.keys == {member.key}
            guard.heartbeats.get().let_go(hold)


def test_a_worker_that_counts_its_tasks_gets_each_member_alone(sandbox):
    site = sandbox.load("apps.packed")
    sandbox.worker("apps.packed", pool="prefork", args=["--max-tasks-per-child=1"])
    made = send(site, site.together, "fresh", ["ok"] * 3)
    ended(site, made)
    events = "SELECT count(DISTINCT data ->> 'worker') FROM {schema}.events WHERE type = %s"
    assert sandbox.sql(events, ["operation.running"]) == [(3,)]


def test_a_worker_that_is_told_to_stop_begins_no_further_member(sandbox):
    site = sandbox.load("apps.packed")
    worker = sandbox.worker("apps.packed", pool="prefork")
    with site.ledger.hold("before together:stop1") as gate:
        made = send(site, site.together, "stop", ["ok"] * 5)
        gate.wait_for_arrival()
        worker.begin_warm_stop()
        eventually(lambda: not sandbox.sql("SELECT 1 FROM {schema}.holders"), "it to leave")
    worker.wait_exit()
    assert [site.once.operations.get(one.key).attempt for one in made] == [1, 1, 0, 0, 0]
    sandbox.worker("apps.packed")
    assert [one.attempt for one in ended(site, made)] == [1] * 5
