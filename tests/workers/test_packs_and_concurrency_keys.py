import itertools

import pytest

from onceproof import NotApplied, OutcomeUnknown
from support.sending import straight
from support.waiting import PATIENCE, eventually


def most_at_once(shop, name):
    moments = [(entry["at"], 1) for entry in shop.ledger.entries(f"start {name}")]
    moments += [(entry["at"], -1) for entry in shop.ledger.entries(f"end {name}")]
    return max(itertools.accumulate(change for _, change in sorted(moments)))


def test_each_member_of_a_pack_keeps_its_own_outcome(shop):
    scripts = [["ok"]] * 7 + [["refused"], ["bug"], ["not_applied", "ok"]]
    made = shop.once.enqueue_many([shop.bulk.s(n, script) for n, script in enumerate(scripts)])
    outcomes = [shop.app.AsyncResult(one.task_id).get(PATIENCE, propagate=False) for one in made]
    assert outcomes[:7] == [{"attempt": 1}] * 7
    assert [type(outcomes[7]), type(outcomes[8]), outcomes[9]] == [
        NotApplied,
        OutcomeUnknown,
        {"attempt": 2},
    ]
    assert shop.ledger.counts("bulk:") == {f"bulk:{n}": 1 for n in range(10) if n != 7}


def test_a_duplicate_of_one_member_waits_for_it_and_touches_no_other(shop, parked):
    with shop.ledger.hold("before bulk:a0") as gate:
        made = shop.once.enqueue_many([shop.bulk.s(f"a{n}") for n in range(3)])
        gate.wait_for_arrival()
        duplicate = shop.bulk.delay("a2")
        parked(1, "bulk:a2")
    assert duplicate.get(PATIENCE) == {"attempt": 1}
    assert [shop.once.operations.wait(one.key, PATIENCE).attempt for one in made] == [1, 1, 1]


def test_a_member_with_a_link_keeps_it(shop):
    shop.once.enqueue_many(
        [shop.bulk.s(f"l{n}").set(link=shop.follow.s(f"l{n}")) for n in range(2)]
    )
    for n in range(2):
        shop.ledger.wait_for(f"followed l{n}")


def test_one_key_runs_in_order_one_at_a_time_and_holds_up_no_other(shop, parked):
    with shop.ledger.hold("before sync:0") as gate:
        made = shop.once.enqueue_many([shop.sync.s("busy", n) for n in range(15)])
        gate.wait_for_arrival()
        parked(14, "sync:%")
        shop.sync.delay("other", "elsewhere").get(PATIENCE)
        shop.once.operations.cancel("sync:1")
    assert shop.app.AsyncResult(made[-1].task_id).get(PATIENCE) is None
    assert [entry["order"] for entry in shop.ledger.entries("start busy")] == [0, *range(2, 15)]
    assert most_at_once(shop, "busy") == 1


def test_a_delayed_operation_does_not_hold_up_its_key(shop):
    shop.once.enqueue(shop.sync.s("patient", "tomorrow").set(countdown=86_400))
    now = shop.once.enqueue(shop.sync.s("patient", "today"))
    assert shop.once.operations.wait(now.key, PATIENCE).state == "succeeded"


@pytest.mark.parametrize("send", ["enqueue", "direct"])
def test_a_limit_of_two_is_used_and_never_passed(shop, parked, send):
    signatures = [shop.export.s(send, f"{send}{n}") for n in range(8)]
    with shop.ledger.hold(f"busy {send}") as gate:
        if send == "enqueue":
            shop.once.enqueue_many(signatures)
        else:
            for signature in signatures:
                straight(signature)
        gate.wait_for_arrival(2)
        parked(6, f"export:{send}%")
    eventually(lambda: shop.ledger.count(f"end {send}") == 8, "all to end")
    assert most_at_once(shop, send) == 2


def test_a_concurrency_key_goes_on_with_retries_that_have_no_end(shop):
    made = shop.once.enqueue_many([shop.report.s("endless", n) for n in range(3)])
    assert shop.once.operations.wait(made[-1].key, PATIENCE).state == "succeeded"
