"""Whatever Redis does, nothing becomes unknown, and the backlog drains once it takes writes."""

import os
import re
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.scene import POOLS, Scene
from support.waiting import eventually


@pytest.fixture(scope="module")
def scene(open_sandbox):
    with open_sandbox(private_redis=True) as sandbox:
        scene = Scene(sandbox)
        scene.workers = [
            scene.worker(pool, 2, args=["-Q", f"{pool},celery"], wait=False) for pool in POOLS
        ]
        for worker in scene.workers:
            worker.wait_ready()
        yield scene


def outlast_the_sweeper(scene):
    """Until Postgres has seen heartbeats for longer than a silent attempt is waited for."""
    [(began,)] = scene.sandbox.sql("SELECT now()")
    beaten = """SELECT bool_and(coalesce(h.alive_until > %s + interval '6.5 s', false))
        FROM {schema}.operations LEFT JOIN {schema}.heartbeats h USING (claim)
        WHERE state = 'running'"""
    eventually(lambda: scene.sandbox.sql(beaten, [began])[0][0], "heartbeats")


@contextmanager
def restarted_twice(scene):
    yield
    scene.sandbox.redis_server.restart(crash=True)
    scene.sandbox.redis_server.restart(crash=True)


@contextmanager
def down(scene):
    scene.sandbox.redis_server.stop(crash=True)
    try:
        yield
        outlast_the_sweeper(scene)
    finally:
        scene.sandbox.redis_server.start()


@contextmanager
def evicting(scene):
    yield
    redis = scene.sandbox.redis
    redis.config_set("maxmemory-policy", "allkeys-random")
    with limited_to_no_memory(redis):
        eventually(lambda: not redis.keys(scene.lease_name("*")), "the leases to be evicted")
    redis.config_set("maxmemory-policy", "noeviction")


@contextmanager
def full(scene):
    with limited_to_no_memory(scene.sandbox.redis):
        yield
        outlast_the_sweeper(scene)


@contextmanager
def limited_to_no_memory(redis):
    redis.config_set("maxmemory", 1)
    try:
        yield
    finally:
        redis.config_set("maxmemory", 0)


@contextmanager
def read_only(scene):
    """A replica of itself, so that it never finds a primary to copy."""
    scene.sandbox.redis.replicaof("127.0.0.1", scene.sandbox.redis_server.port)
    try:
        yield
        outlast_the_sweeper(scene)
    finally:
        scene.sandbox.redis.replicaof("NO", "ONE")


@pytest.mark.parametrize("fault", [restarted_twice, down, evicting, full, read_only])
def test_running_attempts_and_the_backlog_outlast_redis(scene, fault):
    name = fault.__name__
    gates = [scene.hold("after", f"{name}:{pool}") for pool in POOLS]
    calls = [scene.enqueue("at_most_once", f"{name}:{pool}", queue=pool) for pool in POOLS]
    for gate in gates:
        gate.wait_for_arrival()
    with fault(scene):
        calls += [
            scene.enqueue("at_most_once", f"{name}:{pool}:{number}", queue=pool)
            for pool in POOLS
            for number in range(3)
        ]
    leases = [scene.lease_name(f"{name}:{pool}") for pool in POOLS]
    eventually(lambda: scene.sandbox.redis.exists(*leases) == len(leases), "the leases to be back")
    for gate in gates:
        gate.release()
    for call in calls:
        call.wait_for_state("succeeded")
        call.wait_for_message(None)
        assert call.effects == [1]
        assert scene.events(call.key) == ["pending", "running", "succeeded"]
    for call in calls[: len(POOLS)]:  # a result that was stored before the fault went with it
        call.ends("succeeded", [1])
    assert all(worker.running for worker in scene.workers)


def test_answer_that_redis_refuses_is_given_once_it_takes_writes(scene):
    gates = [scene.hold("after", f"answer:{pool}") for pool in POOLS]
    calls = [scene.delay("at_most_once", f"answer:{pool}", queue=pool) for pool in POOLS]
    for gate in gates:
        gate.wait_for_arrival()
    with limited_to_no_memory(scene.sandbox.redis):
        for gate in gates:
            gate.release()
        for call in calls:
            scene.ledger.wait_for(f"refused {call.task_id}")
    # Celery may store its own error first, if Redis takes writes again at just that moment.
    eventually(lambda: all(call.celery_state == "SUCCESS" for call in calls))
    for call in calls:
        call.ends("succeeded", [1])
    assert all(worker.running for worker in scene.workers)


def closed_but_watched(pid):
    """The inodes of sockets that its epoll reports on, and that it no longer has."""
    watched, is_open = set(), set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            is_open.add(descriptor.stat().st_ino)
            about = Path(f"/proc/{pid}/fdinfo/{descriptor.name}").read_text()
            watched |= {int(ino, 16) for ino in re.findall(r"tfd:.* ino:(\w+)", about)}
    assert watched
    return watched - is_open


def test_full_worker_with_a_new_pool_process_goes_on_after_its_connection_is_dropped(open_sandbox):
    with open_sandbox(private_redis=True) as sandbox:
        scene = Scene(sandbox)
        worker = scene.worker("prefork", 1)
        with scene.hold("claimed", "killed") as gate:
            killed = scene.enqueue("idempotent", "killed")
            gate.wait_for_arrival()
            os.kill(gate.arrivals()[0], signal.SIGKILL)
        killed.ends("succeeded", [2])  # in a fork that has the worker's sockets
        with scene.hold("claimed", "slow") as gate:
            scene.enqueue("idempotent", "slow")
            gate.wait_for_arrival()
            calls = [scene.direct("at_most_once", f"behind:{n}") for n in range(40)]
            eventually(lambda: not sandbox.redis.info()["blocked_clients"], "a full worker")
            sandbox.redis.client_kill_filter(_type="normal")
        for call in calls:
            call.ends("succeeded", [1])
        # Whether one of those hangs the worker depends on what gets its number next.
        eventually(lambda: not closed_but_watched(worker.pid), "epoll to forget the socket")
