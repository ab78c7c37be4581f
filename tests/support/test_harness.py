"""Every other test believes the harness, so its faults must be real and its counts true."""

import psycopg
import pytest

from support.waiting import eventually


def test_gate_holds_only_the_arrivals_that_it_was_closed_to(sandbox):
    note = sandbox.load("apps.unguarded").note
    sandbox.worker("apps.unguarded", pool="prefork", concurrency=2)
    with sandbox.ledger.hold("a", first=1) as gate:
        held = note.delay("a")
        held_process = gate.wait_for_arrival()
        assert note.delay("a").get(timeout=60) == "a"
        assert sandbox.ledger.count("a") == 1
    held.get(timeout=60)
    assert sandbox.ledger.entries("a")[1]["pid"] == held_process


def test_two_sandboxes_share_nothing(sandbox, module_sandbox):
    first, second = (each.load("apps.unguarded") for each in (sandbox, module_sandbox))
    first.note("direct")
    second.note.delay("queued")
    assert (sandbox.ledger.count(), module_sandbox.ledger.count()) == (1, 0)
    second.note("direct")
    assert (sandbox.ledger.count(), module_sandbox.ledger.count()) == (1, 1)
    assert (sandbox.redis.llen("celery"), module_sandbox.redis.llen("celery")) == (0, 1)


@pytest.mark.parametrize(("fault", "rows"), [("swallow_reply", 1), ("swallow_request", 0)])
def test_proxy_breaks_a_commit_on_the_side_that_was_asked(sandbox, fault, rows):
    sandbox.sql("CREATE TABLE marks (n int)")
    proxy = sandbox.proxy(sandbox.database_url)
    trap = getattr(proxy, fault)(b"COMMIT")
    with psycopg.connect(proxy.url) as connection:
        connection.execute("INSERT INTO marks VALUES (1)")
        with pytest.raises(psycopg.OperationalError):
            connection.commit()
    trap.wait()
    assert sandbox.sql("SELECT count(*) FROM marks") == [(rows,)]


def test_proxy_refuses_until_it_is_healed(sandbox):
    proxy = sandbox.proxy(sandbox.database_url)
    with psycopg.connect(proxy.url) as connection:
        proxy.refuse()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")
    with pytest.raises(psycopg.OperationalError, match="refused"):
        psycopg.connect(proxy.url)
    proxy.heal()
    with psycopg.connect(proxy.url) as connection:
        assert connection.execute("SELECT 1").fetchone() == (1,)


def test_a_condition_that_never_holds_fails_the_test():
    with pytest.raises(AssertionError, match=r"for rain; saw \[\]"):
        eventually(list, "rain", timeout=0)
