"""Two real beats and a real worker."""

import pytest

from onceproof import InvalidCall
from support.waiting import eventually


@pytest.fixture(scope="module")
def periodic(module_sandbox):
    periodic = module_sandbox.load("apps.periodic")
    periodic.worker = module_sandbox.worker("apps.periodic", pool="threads", concurrency=2)
    beats = [
        module_sandbox.spawn("celery", "-A", "apps.periodic", "beat", "-l", "info", "-s", name)
        for name in ("one", "other")
    ]

    def are_both_sending():
        return all(beat.output().count("Sending due task reports") >= 3 for beat in beats)

    eventually(are_both_sending, "both beats sending", timeout=120)
    for beat in beats:
        beat.kill()
    periodic.ledger.wait_for("tick", 2)
    return periodic


def test_each_slot_runs_once_with_two_beats_and_is_known_on_a_retry(periodic):
    ticks = periodic.ledger.entries("tick")
    slots = [tick["slot"] for tick in ticks]
    assert len(slots) == len(set(slots))
    assert all(slot.endswith("+05:30") for slot in slots)
    assert all(tick["key"].startswith("ticks@") for tick in ticks)


def test_slot_that_two_beats_send_is_one_message(periodic):
    events = periodic.once.events.list(limit=1000)
    replayed = {event.key for event in events if event.type == "operation.replayed"}
    assert periodic.ledger.count("report") >= 2
    assert replayed <= {"stuck:eu"}


def test_slot_parameter_can_be_part_of_the_key(periodic):
    reports = periodic.ledger.entries("report")
    assert len({report["key"] for report in reports}) == len(reports) >= 2
    assert all(report["agrees"] for report in reports)


def test_only_a_slot_that_replays_an_old_receipt_is_warned_about(periodic):
    periodic.worker.wait_for_log("The periodic task stuck did not run: its key 'stuck:eu'")
    assert periodic.ledger.count("stuck") == 1
    assert "The periodic task report" not in periodic.worker.output()
    assert "The periodic task tick" not in periodic.worker.output()


def test_call_from_elsewhere_has_no_slot_unless_it_names_one(periodic):
    assert periodic.by_hand.delay().get(timeout=60) is None
    slot = periodic.by_hand.apply(headers={"onceproof_slot": "2026-06-01T09:00+02:00"}).get()
    assert slot.isoformat() == "2026-06-01T09:00:00+02:00"
    with pytest.raises(InvalidCall, match="a time with its offset"):
        periodic.by_hand.apply(headers={"onceproof_slot": "2026-06-01T09:00"}).get()


def test_log_records_carry_the_key(periodic):
    key = periodic.ledger.entries("tick")[0]["key"]
    periodic.worker.wait_for_log(f"<{key}> ticking")
    periodic.worker.wait_for_log(f"<{key}> Task tick[")
    assert "<-> Connected to redis" in periodic.worker.output()
