"""However a worker ends, on any pool, another one brings its work to a true state."""

import signal

from support.scene import POOLS
from support.waiting import eventually

TASKS = ("at_most_once", "idempotent", "transactional")
AFTER_A_DEATH = {
    "at_most_once": ("outcome_unknown", [1]),
    "idempotent": ("succeeded", [1, 2]),
    "transactional": ("succeeded", [2]),
}


def start_one_of_each_pool(scene):
    """Side by side, as starting takes longest. Each has a queue of its own."""
    workers = {pool: scene.worker(pool, 3, args=["-Q", pool], wait=False) for pool in POOLS}
    return {pool: worker.wait_ready() for pool, worker in workers.items()}


def keep_busy(scene, gates):
    calls = {}
    for pool in POOLS:
        for task in ("idempotent",) if pool == "solo" else TASKS:
            gates.append(scene.hold("after", f"{pool}:{task}"))
            calls[pool, task] = scene.direct(task, f"{pool}:{task}", queue=pool)
    for gate in gates:
        gate.wait_for_arrival()
    return calls


def test_killed_worker_is_recovered_on_each_pool_without_the_visibility_timeout(scene):
    doomed = start_one_of_each_pool(scene)
    calls = keep_busy(scene, [])
    for worker in doomed.values():
        worker.kill()
    heirs = start_one_of_each_pool(scene)
    scene.app.control.add_consumer("celery", destination=[heirs["threads"].hostname])
    for (_, task), call in calls.items():
        call.ends(*AFTER_A_DEATH[task])
    # The broker still holds the dead workers' messages back, for an hour.
    eventually(lambda: scene.sandbox.redis.hlen("unacked") == len(calls))


def test_warm_shutdown_keeps_its_leases_until_its_tasks_finish(scene):
    scene.worker("solo", wait=False)  # its sweeper would give a silent attempt up
    workers, gates = start_one_of_each_pool(scene), []
    calls = keep_busy(scene, gates)
    for worker in workers.values():
        worker.begin_warm_stop()
    for worker in workers.values():
        worker.wait_for_log("Warm shutdown")
    scene.wait_for_searches(9)
    for gate in gates:
        gate.release()
    for call in calls.values():
        call.ends("succeeded", [1])
    assert [worker.wait_exit() for worker in workers.values()] == [0] * len(POOLS)


def test_cold_shutdown_counts_as_a_death(scene):
    heir = scene.worker("solo", wait=False)
    workers, gates = start_one_of_each_pool(scene), []
    calls = keep_busy(scene, gates)
    for worker in workers.values():
        worker.signal_leader(signal.SIGQUIT)
    for pool in ("prefork", "solo", "gevent"):
        workers[pool].wait_exit()
    for gate in gates:
        gate.release()
    workers["threads"].wait_exit()
    heir.wait_ready()
    for pool in POOLS:
        scene.app.control.add_consumer(pool, destination=[heir.hostname])
    for (pool, task), call in calls.items():
        # Nothing can stop a thread, so its task finishes.
        call.ends(*(("succeeded", [1]) if pool == "threads" else AFTER_A_DEATH[task]))
