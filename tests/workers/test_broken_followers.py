"""A message is sent again when a server failed its answer, never when the user's own code did."""

from unittest import mock

import pytest

from support.waiting import eventually


@pytest.fixture(scope="module")
def customised(module_sandbox):
    customised = module_sandbox.load("apps.customised")
    module_sandbox.worker("apps.customised")
    return customised


@pytest.mark.parametrize("name", ["hook", "link", "errback"])
def test_broken_code_after_the_receipt_repeats_no_follower(customised, module_sandbox, name):
    follow, ledger = customised.follow.s(), customised.ledger
    if name == "hook":
        customised.hooked.apply_async([name], link=follow)
    elif name == "link":
        with mock.patch.object(customised.takes_nothing, "typing", False):  # as an older sender
            customised.fine.apply_async([name], link=[follow, customised.takes_nothing.s()])
    else:
        customised.refused.apply_async([name], link_error=customised.broken_errback.s())
    ledger.wait_for(f"followed {name}")
    owed = "SELECT 1 FROM {schema}.outbox WHERE key LIKE %s AND state <> 'kept'"
    eventually(
        lambda: ledger.count(f"followed {name}") > 2 or not module_sandbox.sql(owed, [f"%:{name}"]),
        "the message to be settled",
    )
    assert ledger.count(f"followed {name}") == 1


def test_copy_does_not_leave_a_tracked_task_started(sandbox):
    sandbox.env["ONCEPROOF_LEASE_TTL"] = "600"
    customised = sandbox.load("apps.customised")
    sandbox.worker("apps.customised", pool="threads", concurrency=2)
    with customised.ledger.hold("failure stored", first=1) as gate:
        signature = customised.tracked.s("a").set(link_error=customised.follow.si("a"))
        made = customised.once.enqueue(signature)
        gate.wait_for_arrival()
        sandbox.sql(
            "UPDATE {schema}.outbox SET state = 'due' RETURNING pg_notify(%s, '')", [sandbox.schema]
        )
        kept = "SELECT 1 FROM {schema}.outbox WHERE state = 'kept'"
        eventually(lambda: sandbox.sql(kept), "the copy's answer")
    customised.ledger.wait_for("followed a")
    eventually(lambda: customised.app.backend.get_state(made.task_id) == "FAILURE")
    assert customised.ledger.count("followed a") == 1
