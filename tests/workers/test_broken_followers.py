"""A message is sent again when a server failed its answer, never when the user's own code did."""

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
        (customised.fine.s(name).set(link=[follow]) | customised.takes_nothing.s()).delay()
    else:
        customised.refused.apply_async([name], link_error=customised.broken_errback.s())
    ledger.wait_for(f"followed {name}")
    owed = "SELECT 1 FROM {schema}.outbox WHERE key LIKE %s AND state <> 'kept'"
    eventually(
        lambda: ledger.count(f"followed {name}") > 2 or not module_sandbox.sql(owed, [f"%:{name}"]),
        "the message to be settled",
    )
    # Celery itself calls an errback that raises a second time.
    assert ledger.count(f"followed {name}") <= (2 if name == "errback" else 1)
