"""Whatever dies or is copied, what follows a guarded task is sent once."""

import os
import signal

import pytest
from celery import chord, group
from kombu.exceptions import OperationalError

from support.waiting import eventually

APP = "apps.canvases"


@pytest.fixture(scope="module")
def tasks(module_sandbox):
    module_sandbox.env["ONCEPROOF_LEASE_TTL"] = "1.5"
    tasks = module_sandbox.load(APP)
    module_sandbox.worker(APP, pool="prefork", concurrency=3)
    return tasks


@pytest.fixture
def settle(module_sandbox):
    owed = "SELECT 1 FROM {schema}.outbox WHERE state <> 'kept'"
    return lambda: eventually(lambda: not module_sandbox.sql(owed), "every answer")


@pytest.fixture
def copy(module_sandbox):
    again = "UPDATE {schema}.outbox SET state = 'due' WHERE key = %s RETURNING pg_notify(%s, '')"
    return lambda key: module_sandbox.sql(again, [key, module_sandbox.schema])


@pytest.mark.parametrize("fault", ["death", "copy"])
@pytest.mark.parametrize("point", ["unfollowed", "followed"])
@pytest.mark.parametrize("ending", ["fine", "refused"])
def test_followers_are_sent_once(tasks, settle, copy, ending, point, fault):
    name, ledger = f"{ending}-{point}-{fault}", tasks.ledger
    both = [tasks.guarded.s(name), tasks.plain.s(name)]
    last = "guarded" if ending == "fine" else "inquest"
    with ledger.hold(f"{point} {name}", first=1) as gate:
        if ending == "fine":
            tasks.member.apply_async([name], link=both)
        else:
            tasks.member.apply_async([name], link_error=[tasks.inquest.s(name), both[1]])
        pid = gate.wait_for_arrival()
        if fault == "death":
            os.kill(pid, signal.SIGKILL)
        else:
            copy(name)
            gate.wait_for_arrival(2)
    ledger.wait_for(f"plain {name}")
    settle()
    counts = [ledger.count(each) for each in (name, f"plain {name}", f"{last} {name}")]
    assert counts == [1, 1, 1]


def test_a_copied_member_counts_once_in_a_chord_of_celerys(tasks, settle, copy):
    ledger = tasks.ledger
    with ledger.hold("followed c", first=1) as gate:
        tasks.counted.apply_async(["c"], chord=tasks.plain.s("never"), group_id="group")
        gate.wait_for_arrival()
        copy("c")
        gate.wait_for_arrival(2)
    settle()
    assert ledger.count("counted c") == 1


def test_a_chord_outlasts_copies_and_an_empty_redis(tasks, module_sandbox, settle, copy):
    ledger, member = tasks.ledger, tasks.member
    with ledger.hold("in slow") as gate:
        header = [member.s("quick"), member.s("slow"), member.s("late").set(countdown=1)]
        chord(header)(tasks.plain.s("body"))
        gate.wait_for_arrival()
        ledger.wait_for("quick")
        copy("slow")
        module_sandbox.redis.flushdb()
    ledger.wait_for("plain body")
    settle()
    assert [e["value"] for e in ledger.entries("plain body")] == [["quick", "slow", "late"]]


def test_nothing_of_a_canvas_is_sent_while_postgres_is_away(sandbox):
    sandbox.env["ONCEPROOF_DATABASE_URL"] = f"postgresql://nobody@/none?host={sandbox.folder}"
    tasks = sandbox.load(APP, migrate=False)
    with pytest.raises(OperationalError, match="not sent"):
        group(tasks.plain.s(1, "a"), tasks.member.s("b")).delay()
    assert sandbox.redis.llen("celery") == 0


def test_a_chord_that_is_sent_while_redis_is_away_is_recorded(open_sandbox):
    with open_sandbox(private_redis=True) as sandbox:
        tasks = sandbox.load(APP)
        sandbox.redis_server.stop()
        chord([tasks.member.s("a"), tasks.member.s("b")])(tasks.plain.s("body"))
        assert [tasks.once.operations.get(key).state for key in "ab"] == ["pending"] * 2
