"""A row in Flower's list, whatever the order in which its events arrive."""

from itertools import permutations
from types import SimpleNamespace

import pytest
from celery.events.state import Task

from onceproof.tasks.flower.task_rows import key_of, with_guards_word
from onceproof.tasks.worker.announcements import kwargs_with_key, sends_events

RECEIVED = {"name": "charge", "kwargs": "{'operation_key': 'charge:7'}"}
FIELDS = {"received": RECEIVED, "started": {}, "succeeded": {}, "failed": {}, "retried": {}}


def row_after(events):
    row = Task("id")
    for at, subject in events:
        fields = FIELDS.get(subject, {"operation_key": "charge:7"})
        with_guards_word(Task.event)(row, subject, at, at, dict(fields))
    return row


@pytest.mark.parametrize(
    ("subjects", "state"),
    [
        ("received started succeeded", "SUCCESS"),
        ("received started replayed succeeded", "REPLAYED"),
        ("received started parked", "PARKED"),
        ("received started awaiting_review", "AWAITING_REVIEW"),
        ("received started outcome_unknown failed", "OUTCOME_UNKNOWN"),
        ("received started cancelled failed", "CANCELLED"),
        ("received started denied failed", "DENIED"),
        ("received started expired failed", "EXPIRED"),
    ],
)
def test_one_delivery_shows_the_same_in_any_order(subjects, state):
    for events in permutations(enumerate(subjects.split(), 1)):
        row = row_after(events)
        assert (row.state, key_of(row)) == (state, "charge:7"), events


@pytest.mark.parametrize(
    ("subjects", "state"),
    [
        ("received parked received started", "STARTED"),
        ("received parked received failed", "FAILURE"),
        ("received outcome_unknown received retried", "RETRY"),
        ("received outcome_unknown failed received failed", "FAILURE"),
        ("received retried received started waiting", "WAITING"),
        ("received succeeded received started retried", "SUCCESS"),
        ("received replayed succeeded received started succeeded", "REPLAYED"),
    ],
)
def test_later_delivery_replaces_all_but_a_success(subjects, state):
    assert row_after(enumerate(subjects.split(), 1)).state == state


@pytest.mark.parametrize("key", ["a'b", 'a"b', "a'\"\\b}", "é\u202e"])
@pytest.mark.parametrize("shown", ["{}", "{'cents': 7}", "(hidden)", None])
def test_any_key_is_read_back_from_the_row(key, shown):
    headers = {"id": "id", "operation_key": key, "onceproof_recorded": "id"}
    request = SimpleNamespace(id="id", kwargsrepr=shown, request_dict=headers)
    assert key_of(SimpleNamespace(kwargs=kwargs_with_key(request))) == key


@pytest.mark.parametrize(
    ("groups", "sends"), [({"worker"}, False), ({"worker", "task"}, True), (set(), True)]
)
def test_worker_that_sends_only_heartbeats_does_no_work_for_events(groups, sends):
    eventer, task = SimpleNamespace(enabled=True, groups=groups), SimpleNamespace(send_events=True)
    assert sends_events(SimpleNamespace(eventer=eventer, task=task)) is sends
