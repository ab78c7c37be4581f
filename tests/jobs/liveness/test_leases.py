import fakeredis
import pytest

from onceproof import Unavailable
from onceproof.jobs.liveness.leases import Leases


@pytest.fixture
def leases(sandbox):
    return Leases(lambda: sandbox.redis, "test", ttl=600)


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
    assert 0 < sandbox.redis.pttl("test:lease:k") <= 600_000


def test_a_redis_that_is_down_is_one_clear_error():
    server = fakeredis.FakeServer()
    server.connected = False
    with pytest.raises(Unavailable, match="lease_url"):
        Leases(lambda: fakeredis.FakeRedis(server=server), "test", 1).acquire("k", "t")
