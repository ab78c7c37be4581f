import fakeredis
import pytest

from onceproof import Unavailable
from onceproof.jobs.liveness.leases import Leases, own_token


@pytest.fixture
def leases(sandbox):
    return Leases(lambda: sandbox.redis, "test", 600, lambda: 7)


def test_only_the_holder_can_renew_or_release(leases):
    assert leases.acquire("k", "first")
    assert not leases.acquire("k", "second")
    assert leases.hold([("k", "second"), ("k", "first")]) == [False, True]
    leases.release([("k", "second")])
    assert leases.are_held([("k", "first"), ("k", "second")]) == [True, False]
    leases.release([("k", "first")])
    assert leases.acquire("k", "second")


def test_the_holder_writes_a_lost_lease_again_but_its_parent_only_extends(leases, sandbox):
    leases.acquire("k", "first")
    sandbox.redis.flushdb()
    leases.extend([("k", "first")])
    assert leases.are_held([("k", "first")]) == [False]
    assert leases.hold([("k", "first")]) == [True]
    assert 0 < sandbox.redis.pttl("test:7:lease:k") <= 600_000


def test_two_installations_on_one_redis_do_not_meet(leases, sandbox):
    other = Leases(lambda: sandbox.redis, "test", 600, lambda: 8)
    assert leases.acquire("k", "first")
    leases.renew([("k", "first")])
    assert other.acquire("k", "second")
    other.release([("k", "second")])
    assert leases.are_held([("k", "first")]) == [True]


def test_a_request_releases_the_lease_of_its_process_and_no_other(leases):
    leases.acquire("k", own_token("request"))
    leases.release([("k", "requ"), ("k", own_token("request"))])
    assert not leases.acquire("k", "other")
    leases.release([("k", "request")])
    assert leases.acquire("k", "other")


def test_a_redis_that_is_down_is_one_clear_error():
    server = fakeredis.FakeServer()
    server.connected = False
    with pytest.raises(Unavailable, match="lease_url"):
        Leases(lambda: fakeredis.FakeRedis(server=server), "test", 1, lambda: 7).acquire("k", "t")
