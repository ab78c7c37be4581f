"""Postgres restarts, is cut off or loses an acknowledgement: one effect, and a true state."""

import pytest

from support.scene import POOLS, Scene

TASKS = ("at_most_once", "idempotent", "transactional")


@pytest.fixture(scope="module")
def scene(open_sandbox):
    with open_sandbox(private_postgres=True) as sandbox:
        scene = Scene(sandbox)
        scene.proxy = sandbox.proxy(sandbox.database_url)
        # Only this worker goes through the proxy, and the others' sweepers keep watching.
        proxied = {"ONCEPROOF_DATABASE_URL": scene.proxy.url}
        scene.workers = {
            pool: scene.worker(
                pool,
                3,
                args=["-Q", f"{pool},celery" if pool == "gevent" else pool],
                env=proxied if pool == "threads" else None,
                wait=False,
            )
            for pool in POOLS
        }
        for worker in scene.workers.values():
            worker.wait_ready()
        yield scene


def provider_or_row(task, attempt_that_commits):
    return [attempt_that_commits if task == "transactional" else 1]


@pytest.mark.parametrize("swallow", ["swallow_reply", "swallow_request"])
@pytest.mark.parametrize("sender", ["enqueue", "direct"])
def test_claim_whose_connection_breaks_runs_once(scene, swallow, sender):
    key = f"claim:{swallow}:{sender}"
    with scene.hold("leased", key) as gate:
        call = getattr(scene, sender)("at_most_once", key, queue="threads")
        gate.wait_for_arrival()
        token = scene.sandbox.redis.get(scene.lease_name(key))
        trap = getattr(scene.proxy, swallow)(key.encode(), token)
    trap.wait()
    call.ends("succeeded", [1])
    assert call.operation.attempt == 1


def test_claim_of_a_step_whose_acknowledgement_is_lost_runs_once(scene):
    trap = scene.proxy.swallow_reply(b"stepping#at_most_once", b"{}")
    call = scene.enqueue("steps", "stepping", queue="threads")
    trap.wait()
    call.ends("succeeded", [])
    assert scene.effects("stepping#at_most_once") == [1]


@pytest.mark.parametrize("swallow", ["swallow_reply", "swallow_request"])
@pytest.mark.parametrize("task", [*TASKS, "steps"])
def test_receipt_whose_connection_breaks_is_written_once(scene, swallow, task):
    key = f"receipt:{swallow}:{task}"
    trap = getattr(scene.proxy, swallow)(f'"receipt for {key}"'.encode())
    call = scene.enqueue(task, key, queue="threads")
    trap.wait()
    call.ends("succeeded", [] if task == "steps" else provider_or_row(task, 2))
    assert (scene.events(key).count("succeeded"), call.followers) == (1, 1)


@pytest.mark.parametrize(("swallow", "attempt"), [("swallow_reply", 1), ("swallow_request", 2)])
def test_row_tells_whether_a_commit_that_was_cut_off_went_through(scene, swallow, attempt):
    key = f"commit:{swallow}"
    with scene.hold("uncommitted", key) as gate:
        call = scene.enqueue("transactional", key, queue="threads")
        gate.wait_for_arrival()
        trap = getattr(scene.proxy, swallow)(b"COMMIT\0")
    trap.wait()
    call.ends("succeeded", [attempt])


def test_pack_whose_receipt_and_next_claim_are_not_acknowledged_runs_once(scene):
    trap = scene.proxy.swallow_reply(b"receipt for together:0")
    calls = scene.enqueue_batch("idempotent_batch", [f"together:{n}" for n in range(3)], "threads")
    trap.wait()
    for call in calls:
        call.ends("succeeded", [1])


@pytest.mark.parametrize("task", TASKS)
def test_final_write_that_fails_once_ends_all_the_same(scene, task):
    key = f"hiccup:{task}"
    scene.sandbox.sql(f"""
        CREATE SEQUENCE writes_{task};
        CREATE FUNCTION hiccup_{task}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('writes_{task}') = 1 THEN RAISE 'a passing fault'; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER hiccup_{task} BEFORE UPDATE ON {{schema}}.operations FOR EACH ROW
            WHEN (NEW.key = '{key}' AND NEW.state = 'succeeded') EXECUTE FUNCTION hiccup_{task}()
    """)
    scene.enqueue(task, key, queue="prefork").ends("succeeded", provider_or_row(task, 2))
    assert scene.sandbox.sql(f"SELECT last_value FROM writes_{task}") == [(2,)]


def test_worker_cut_off_from_postgres_keeps_its_lease_and_writes_the_receipt_later(scene):
    with scene.hold("after", "cut off") as gate:
        call = scene.enqueue("at_most_once", "cut off", queue="threads")
        gate.wait_for_arrival()
        scene.proxy.refuse()
    try:
        scene.workers["threads"].wait_for_log("'cut off' waits for Postgres")
        scene.wait_for_searches(8)
    finally:
        scene.proxy.heal()
    call.ends("succeeded", [1])
    assert scene.events("cut off") == ["pending", "running", "succeeded"]


def test_crash_of_postgres_loses_no_message_and_repeats_no_effect_on_any_pool(scene):
    cut = [(pool, task) for pool in POOLS if pool != "solo" for task in TASKS[::2]]
    gates = [scene.hold("after", f"crash:{pool}:{task}") for pool, task in cut]
    running = [scene.enqueue(task, f"crash:{pool}:{task}", queue=pool) for pool, task in cut]
    for gate in gates:
        gate.wait_for_arrival()
    scene.sandbox.postgres_server.stop(crash=True)
    try:
        for gate in gates:
            gate.release()
        sent = [scene.direct("at_most_once", f"meanwhile:{pool}", queue=pool) for pool in POOLS]
        for worker in scene.workers.values():
            worker.wait_for_log("A message will be delivered again")
        assert not scene.ledger.counts("meanwhile:")
    finally:
        scene.sandbox.postgres_server.start()
    for (_, task), call in zip(cut, running, strict=True):
        call.ends("succeeded", provider_or_row(task, 2))
    for call in sent:
        call.ends("succeeded", [1])
    for worker in scene.workers.values():
        worker.wait_for_log("relay works again")
