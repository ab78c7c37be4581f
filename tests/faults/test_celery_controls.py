"""Celery's revoke, expires, purge and time limits each end in a true state."""

import pytest
from celery import chord
from celery.exceptions import ChordError, SoftTimeLimitExceeded, TaskRevokedError

from support.waiting import PATIENCE, eventually


@pytest.fixture(scope="module")
def scene(module_scene):
    """One worker does the work. The others hear every broadcast too."""
    start = module_scene.worker
    module_scene.workers = [
        start("prefork", 2, wait=False),
        start("gevent", 4, args=["-Q", "gevent"], wait=False),
        start("threads", 1, args=["-Q", "threads"], wait=False),
    ]
    for worker in module_scene.workers:
        worker.wait_ready()
    # Under gevent, a worker that is ready may not yet listen for broadcasts.
    eventually(lambda: len(module_scene.app.control.ping(timeout=1, limit=3)) == 3)
    return module_scene


def queue_of(pool):
    return "celery" if pool == "prefork" else pool


def broadcast(scene, command, **arguments):
    replies = scene.app.control.broadcast(
        command, arguments, reply=True, limit=len(scene.workers), timeout=PATIENCE
    )
    assert [list(answer) for reply in replies for answer in reply.values()] == [["ok"]] * 3


def revoke(scene, call, **options):
    broadcast(scene, "revoke", task_id=call.task_id, **options)


def consume(scene, queue):
    scene.app.control.add_consumer(queue, destination=[scene.workers[0].hostname])


def assert_never_ran(call, state):
    call.wait_for_state(state)
    call.wait_for_message(None)
    with pytest.raises(TaskRevokedError):
        call.get()
    assert (call.operation.state, call.effects, call.followers) == (state, [], 0)


@pytest.mark.parametrize("sender", ["enqueue", "direct"])
def test_revoked_message_in_the_queue_is_cancelled(scene, sender):
    queue = f"unheard-{sender}"
    call = getattr(scene, sender)("at_most_once", f"queued:{sender}", queue=queue)
    eventually(lambda: scene.sandbox.redis.llen(queue))
    revoke(scene, call)
    consume(scene, queue)
    assert_never_ran(call, "cancelled")


def test_revoked_message_that_waits_in_the_outbox_is_cancelled_at_once(scene):
    call = scene.enqueue("at_most_once", "delayed", countdown=86_400)
    revoke(scene, call)
    assert_never_ran(call, "cancelled")


def test_revoked_work_is_not_run_by_a_later_call_with_its_key(scene):
    call = scene.enqueue("at_most_once", "sent again", countdown=86_400)
    revoke(scene, call)
    call.wait_for_state("cancelled")
    scene.delay("at_most_once", call.key).ends("cancelled", [])


def test_revoked_message_that_waits_for_a_thread_is_cancelled(scene):
    with scene.hold("before", "in the way") as gate:
        first = scene.delay("at_most_once", "in the way", queue="threads")
        gate.wait_for_arrival()
        call = scene.delay("at_most_once", "prefetched", queue="threads")
        scene.workers[2].wait_for_log(f"{call.task_id}] received")
        revoke(scene, call, terminate=True)
    first.ends("succeeded", [1])
    assert_never_ran(call, "cancelled")


def test_revoked_plain_task_leaves_the_outbox(scene):
    signature = scene.tasks.plain.s("published").set(task_id="published", countdown=86_400)
    scene.once.publish(signature)
    broadcast(scene, "revoke", task_id=["published"])
    query = "SELECT 1 FROM {schema}.outbox WHERE task_id = 'published'"
    eventually(lambda: not scene.sandbox.sql(query))


def test_revoked_duplicate_fails_its_chord_and_spares_the_first_caller(scene):
    with scene.hold("before", "twice") as gate:
        first = scene.enqueue("at_most_once", "twice")
        gate.wait_for_arrival()
        member = scene.tasks.at_most_once.s("twice").set(task_id="second caller")
        other = scene.tasks.plain.s("other member")
        result = chord([member, other], scene.tasks.follow.s("chord of twice"))()
        parked = "SELECT 1 FROM {schema}.outbox WHERE key = 'twice' AND state = 'parked'"
        eventually(lambda: scene.sandbox.sql(parked))
        broadcast(scene, "revoke", task_id="second caller")
        with pytest.raises((TaskRevokedError, ChordError)):
            result.get(timeout=PATIENCE)
    first.ends("succeeded", [1])


@pytest.mark.parametrize("sender", ["enqueue", "direct"])
def test_revoke_of_a_running_task_never_tells_the_caller_that_it_was_revoked(scene, sender):
    key = f"running:{sender}"
    with scene.hold("after", key) as gate:
        call = getattr(scene, sender)("at_most_once", key)
        gate.wait_for_arrival()
        revoke(scene, call)
        assert (call.operation.state, call.celery_state) == ("running", "PENDING")
    call.ends("succeeded", [1])


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
@pytest.mark.parametrize("task", ["at_most_once", "idempotent"])
def test_terminated_outside_effect_is_unknown_and_is_not_retried(scene, pool, task):
    key = f"terminated:{pool}:{task}"
    with scene.hold("after", key) as gate:
        call = scene.delay(task, key, queue=queue_of(pool))
        gate.wait_for_arrival()
        revoke(scene, call, terminate=True)
        call.ends("outcome_unknown", [1])


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_terminated_transaction_is_cancelled(scene, pool):
    key = f"terminated:{pool}:transactional"
    with scene.hold("after", key) as gate:
        call = scene.enqueue("transactional", key, queue=queue_of(pool))
        gate.wait_for_arrival()
        broadcast(scene, "terminate", task_id=call.task_id, signal="KILL")
        assert_never_ran(call, "cancelled")


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_task_terminated_after_its_receipt_has_succeeded(scene, pool):
    key = f"terminated late:{pool}"
    with scene.hold("recorded", key) as gate:
        call = scene.delay("at_most_once", key, queue=queue_of(pool))
        gate.wait_for_arrival()
        revoke(scene, call, terminate=True)
        call.ends("succeeded", [1])


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_task_terminated_before_its_claim_is_cancelled(scene, pool):
    key = f"terminated early:{pool}"
    with scene.hold("leased", key) as gate:
        call = scene.delay("at_most_once", key, queue=queue_of(pool))
        gate.wait_for_arrival()
        revoke(scene, call, terminate=True)
        assert_never_ran(call, "cancelled")


def test_thread_that_cannot_be_terminated_finishes_and_says_so(scene):
    with scene.hold("after", "thread") as gate:
        call = scene.delay("at_most_once", "thread", queue="threads")
        gate.wait_for_arrival()
        revoke(scene, call, terminate=True)
    call.ends("succeeded", [1])


def test_task_terminated_by_its_stamp_is_not_retried(scene):
    stamps = {"stamped_headers": ["tenant"], "tenant": "gone"}
    with scene.hold("after", "stamped") as gate:
        call = scene.delay("idempotent", "stamped", **stamps)
        gate.wait_for_arrival()
        broadcast(scene, "revoke_by_stamped_headers", headers={"tenant": "gone"}, terminate=True)
        call.ends("outcome_unknown", [1])


@pytest.mark.parametrize("sender", ["enqueue", "direct"])
def test_expired_message_is_never_run(scene, sender):
    call = getattr(scene, sender)("at_most_once", f"expired:{sender}", countdown=0.3, expires=0.1)
    assert_never_ran(call, "expired")


def test_retry_that_expires_after_an_ambiguous_attempt_is_unknown(scene):
    with scene.hold("after", "expiring") as gate:
        call = scene.enqueue("unanswered_idempotent", "expiring", expires=3_600)
        gate.wait_for_arrival()
        scene.sandbox.sql(
            """UPDATE {schema}.outbox SET envelope = jsonb_set(
                envelope::jsonb, '{headers,expires}', '"2001-01-01T00:00:00+00:00"'
            ) WHERE key = 'expiring'"""
        )
    call.ends("outcome_unknown", [1])


def test_purge_loses_no_enqueued_work_and_revives_no_revoked_work(scene):
    kept, revoked = (scene.enqueue("at_most_once", key, queue="purged") for key in ("a", "b"))
    for call in (kept, revoked):
        call.wait_for_message("sent")
    revoke(scene, revoked)
    with scene.app.connection() as connection:
        assert connection.default_channel.queue_purge("purged") >= 2
    consume(scene, "purged")
    kept.ends("succeeded", [1])
    assert_never_ran(revoked, "cancelled")


LIMIT = 3  # long enough for a busy machine to reach the gate


def held_past_their_limit(scene, name, tasks, point="after", **options):
    gates = [scene.hold(point, f"{name}:{task}") for task in tasks]
    calls = [scene.delay(task, f"{name}:{task}", **options) for task in tasks]
    for gate in gates:
        gate.wait_for_arrival()
    return calls


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_hard_time_limit_counts_as_a_death(scene, pool):
    tasks = ("at_most_once", "idempotent", "transactional")
    options = {"queue": queue_of(pool), "time_limit": LIMIT}
    once, idempotent, transactional = held_past_their_limit(scene, f"hard:{pool}", tasks, **options)
    [late] = held_past_their_limit(scene, f"late:{pool}", ["at_most_once"], "recorded", **options)
    once.ends("outcome_unknown", [1])
    idempotent.ends("succeeded", [1, 2])
    transactional.ends("succeeded", [2])
    late.ends("succeeded", [1])
    errbacks = scene.ledger.entries(f"errback {once.key}")
    assert {errback["error"] for errback in errbacks} == {"OutcomeUnknown"}
    for call in (idempotent, transactional, late):
        assert not scene.ledger.count(f"errback {call.key}")


def test_soft_time_limit_counts_as_an_exception_of_the_body(scene):
    tasks = ("at_most_once", "transactional")
    once, transactional = held_past_their_limit(scene, "soft", tasks, soft_time_limit=LIMIT)
    once.ends("outcome_unknown", [1])
    with pytest.raises(SoftTimeLimitExceeded):
        transactional.get()
    assert (transactional.operation.state, transactional.effects) == ("failed", [])


def test_no_loop_of_any_pool_has_failed(scene):
    for worker in scene.workers:
        assert "and will keep trying" not in worker.output()
