"""A live operation whose message is gone is found, and gets exactly one new message."""

import psycopg
import pytest

from onceproof.jobs.liveness import stranded
from onceproof.models import outbox, outbox_relay, outbox_writes
from onceproof.models.admin import stuck

MESSAGES = "SELECT key, task_id, state FROM {schema}.outbox ORDER BY key"


@pytest.fixture(scope="module")
def loaded(module_sandbox):
    return module_sandbox.load("apps.shop").once._runtime


@pytest.fixture
def runtime(loaded, module_sandbox):
    module_sandbox.sql("TRUNCATE {schema}.outbox, {schema}.operations, {schema}.turns")
    return loaded


def store(sandbox, key, state, due_in=None, parent=None):
    sandbox.sql(
        """INSERT INTO {schema}.operations
            (key, task, task_id, state, due_at, parent, arguments_type, arguments)
        VALUES (%s, 't', %s, %s, now() + %s::interval, %s, 'application/json', '[[], {}, {}]')""",
        [key, f"id of {key}", state, due_in, parent],
    )


def found(runtime, *, everything=False):
    return {each.obstacle: each.number for each in runtime.overview.stuck(everything=everything)}


def sweep(runtime):
    chore = stranded.Stranded(runtime.database, "me", 0.0)
    while chore.run_once() or chore._place:
        pass


def test_only_what_waits_for_a_message_gets_one(runtime, module_sandbox, monkeypatch):
    monkeypatch.setattr(stranded, "_LOOKED_AT_ONCE", 2)
    monkeypatch.setattr(stranded, "_MENDED_AT_ONCE", 1)
    for state in ("running", "outcome_unknown", "failed", "succeeded", "cancelled"):
        store(module_sandbox, state, state)
    store(module_sandbox, "step", "pending", "0 s", parent="running")
    store(module_sandbox, "asked", "outcome_unknown", "0 s")
    store(module_sandbox, "due", "pending", "0 s")
    store(module_sandbox, "later", "pending", "1 day")
    store(module_sandbox, "reviewed", "awaiting_review")
    assert found(runtime) == found(runtime, everything=True) == {"no_message": 4}

    sweep(runtime)
    states = {"asked": "due", "due": "due", "later": "due", "reviewed": "parked"}
    assert module_sandbox.sql(MESSAGES) == [(k, f"id of {k}", s) for k, s in states.items()]
    taken = outbox_relay.take(runtime.database, 9, 2**20, outbox_relay.Rooms({}, 9))
    assert {row.key for row in taken.messages} == {"asked", "due"}
    assert found(runtime) == {}

    before = module_sandbox.sql("SELECT * FROM {schema}.outbox ORDER BY id")
    sweep(runtime)
    assert module_sandbox.sql("SELECT * FROM {schema}.outbox ORDER BY id") == before


def test_work_that_ends_or_gets_its_message_meanwhile_is_left_alone(runtime, module_sandbox):
    for key in ("ended", "ending", "mended"):
        store(module_sandbox, key, "pending", "0 s")
    keys, _ = outbox.stranded_after(runtime.database, None, 10)
    assert outbox_writes.restore(runtime.database, ["mended"]) == ["mended"]
    runtime.operations.cancel("ended")
    with psycopg.connect(module_sandbox.database_url) as other:
        runtime.operations.cancel("ending", session=other)
        assert (len(keys), outbox_writes.restore(runtime.database, keys)) == (3, [])
    assert [key for key, *_ in module_sandbox.sql(MESSAGES)] == ["mended"]


def test_one_in_the_middle_of_a_backlog_is_found_by_doctor_and_mended(runtime, module_sandbox):
    module_sandbox.sql(
        "SELECT count({schema}.enqueue('t', n::text)) FROM generate_series(1, %s) n",
        [2 * stuck._AT_EACH_END + 1],
    )
    middle = str(stuck._AT_EACH_END + 1)
    module_sandbox.sql("DELETE FROM {schema}.outbox WHERE key IN ('1', %s)", [middle])
    assert found(runtime) == {"no_message": 1}
    assert found(runtime, everything=True) == {"no_message": 2}
    sweep(runtime)
    assert found(runtime, everything=True) == {}
