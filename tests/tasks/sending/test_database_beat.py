"""The real django-celery-beat, in a process of its own, with a task that has `catch_up=24`."""

import json
import uuid

import pytest


@pytest.fixture(scope="module")
def sent(module_sandbox):
    done = module_sandbox.run("python", "-m", "apps.database_beat")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "history",
    [
        "new_with_start_time",
        "new_with_start_time_long_past",
        "new_crontab_with_start_time",
        "enabled_again_in_bulk",
        "toggled_off_and_on",
    ],
)
def test_entry_that_is_new_or_enabled_again_runs_once(sent, history):
    assert len(sent[history]) == 1


def test_slots_since_the_last_run_and_the_start_time_are_caught_up(sent):
    assert len(sent["stopped"]) == 3
    assert len(sent["paused_by_a_later_start_time"]) == 2


@pytest.mark.parametrize(
    ("history", "key"),
    [
        ("clocked", "entry@2025-03-01T09:30:00Z"),
        ("one_off_found_late", "entry@2025-03-02T00:00:00Z"),
        ("one_off_with_start_time", "entry@2025-03-05T00:00:00Z"),
        ("one_off_past_its_start_time", "entry@2025-03-05T00:00:00Z"),
    ],
)
def test_two_beats_send_a_one_off_entry_as_one_operation(sent, history, key):
    task_id = uuid.uuid5(uuid.UUID("6f1c5a0e-3b7d-4c59-9a42-0d8e7b2f41c6"), f"bill {key}")
    assert sent[history] == [[key, str(task_id)]] * 2


def test_two_beats_send_a_solar_entry_as_one_operation(sent):
    one, other = sent["solar"]
    assert one == other
    assert one[0].startswith("entry@")
