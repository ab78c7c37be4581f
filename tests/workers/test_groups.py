"""Groups on real workers, which end members side by side and are killed."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.waiting import PATIENCE, eventually

APP = "apps.batches"


@pytest.fixture(scope="module")
def tasks(module_sandbox):
    tasks = module_sandbox.load(APP)
    module_sandbox.worker(APP, pool="prefork", concurrency=2, wait=False)
    module_sandbox.worker(APP, pool="threads", concurrency=4)
    return tasks


def reports(tasks, group):
    key = eventually(lambda: (found := tasks.once.groups.get(group)) and found.then_key)
    assert tasks.once.operations.wait(key, PATIENCE).state == "succeeded"
    return [entry["counts"] for entry in tasks.ledger.entries(f"report {group}")]


def test_counts_are_true_while_senders_add_and_workers_end(tasks):
    once = tasks.once
    calls = [
        tasks.book.s(f"n{n}") if n % 3 else tasks.send.s(f"n{n}", "refused" if n % 2 else None)
        for n in range(150)
    ]
    keys = [each.key for each in once.enqueue_many(calls[:100])]

    def add(group):
        for start in range(0, 150, 10):
            found = once.enqueue_many(calls[start : start + 10], group=group)
            seen = once.groups.get(group)
            assert seen.total >= start + 10
            assert min(seen.counts.values()) >= 0
            keys.extend(each.key for each in found)
        once.enqueue_many([], group=group, then=tasks.report.s(group))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add, ["shared", "shared", "other"]))

    for group in ("shared", "other"):
        assert reports(tasks, group) == [{"succeeded": 125, "failed": 25}]
    truth = Counter(once.operations.get(key).state for key in set(keys))
    assert +Counter(once.groups.get("shared").counts) == truth


def test_member_of_a_killed_process_holds_the_group_until_it_is_settled(tasks, module_sandbox):
    once = tasks.once
    doomed = module_sandbox.worker(APP, pool="prefork", args=["-Q", "doomed"])
    with tasks.ledger.hold("victim") as gate:
        calls = [tasks.send.s("victim").set(queue="doomed"), tasks.send.s("bystander")]
        once.enqueue_many(calls, group="killed", then=tasks.report.s("killed"))
        os.kill(gate.wait_for_arrival(), signal.SIGKILL)
        doomed.kill()
    counts = {"outcome_unknown": 1, "succeeded": 1}
    eventually(lambda: +Counter(once.groups.get("killed").counts) == counts)
    group = once.groups.get("killed")
    assert (group.ended, group.then_key) == (1, None)

    once.operations.resolve(once.operations.get("send:victim"), "not_applied", by="on-call")

    assert reports(tasks, "killed") == [{"failed": 1, "succeeded": 1}]


def test_transactional_body_makes_a_group_in_its_own_commit(tasks):
    tasks.once.enqueue(tasks.fan_out.s("fanned", 3))
    assert reports(tasks, "fanned") == [{"succeeded": 3}]


def test_then_waits_for_the_replacements_of_members(tasks):
    ways = ["alone", "refused", "chain"]
    with tasks.ledger.hold("last of chain") as gate:
        calls = [tasks.hand_on.s(how) for how in ways]
        tasks.once.enqueue_many(calls, group="replaced", then=tasks.report.s("replaced"))
        gate.wait_for_arrival()
        group = tasks.once.groups.get("replaced")
        assert (group.total, group.ended < 3, group.then_key) == (3, True, None)
    assert reports(tasks, "replaced") == [{"failed": 1, "succeeded": 2}]
