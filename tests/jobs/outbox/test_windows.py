"""A backlog stays in Postgres, and the broker has a window of each queue and priority."""

import time

import pytest

from onceproof.jobs.outbox.windows import FIRST_SIZE


@pytest.fixture
def queued(sandbox):
    return sandbox.load("apps.queued")


@pytest.fixture
def relay(queued):
    broker, relay = queued.once._runtime.new_relay("test")
    yield relay
    broker.close()


def publish(relay):
    while relay.run_once():
        pass


def enqueue(queued, prefix, count, padding="", **options):
    calls = [queued.job.s(f"{prefix}{n}", padding).set(**options) for n in range(count)]
    queued.once.enqueue_many(calls)


def test_a_backlog_holds_up_no_other_queue_or_priority(queued, relay, sandbox):
    enqueue(queued, "backlog", 3 * FIRST_SIZE)
    enqueue(queued, "elsewhere", 2, queue="other")
    enqueue(queued, "urgent", 1, priority=9)
    publish(relay)
    sent = "SELECT line, count(*) FROM {schema}.outbox WHERE state = 'sent' GROUP BY 1 ORDER BY 1"
    assert sandbox.sql(sent) == [("celery 0", FIRST_SIZE), ("celery 9", 1), ("other 0", 2)]
    assert sandbox.redis.llen("celery") == FIRST_SIZE
    assert relay.seconds_until_due() <= 1

    work = sandbox.sql("SELECT * FROM {schema}.due_work() ORDER BY 1")
    assert work == [("celery", 3 * FIRST_SIZE + 1), ("other", 2)]
    status = queued.once._runtime.overview.status()
    assert (status.oldest_due, status.oldest_sent > 0) == (None, True)


def test_a_window_is_filled_again_in_order_as_it_drains(queued, relay, sandbox):
    enqueue(queued, "n", FIRST_SIZE + 50)
    publish(relay)
    sandbox.redis.ltrim("celery", 0, 9)
    time.sleep(max(relay.seconds_until_due(), 0))
    publish(relay)
    assert sandbox.redis.llen("celery") == 60
    assert f"n{FIRST_SIZE + 49}".encode() in sandbox.redis.lindex("celery", 0)


def test_the_backlog_of_other_senders_does_not_starve_ours(queued, relay, sandbox):
    sandbox.redis.rpush("celery", *["another's message"] * 1_000)
    enqueue(queued, "n", 2_000)
    publish(relay)
    assert 1_000 + FIRST_SIZE <= sandbox.redis.llen("celery") - 1_000 < 2_000


def test_passes_and_windows_are_bounded_by_bytes(queued, relay, sandbox):
    enqueue(queued, "large", 40, "x" * 1_000_000)
    assert 1 <= relay.run_once() <= 9
    assert relay.has_more
    publish(relay)
    assert 3 < sandbox.redis.llen("celery") <= 9


def test_a_sender_publishes_only_while_no_worker_lives(queued, sandbox, monkeypatch):
    monkeypatch.setattr("onceproof.jobs.outbox.stand_in._TRUSTED_FOR", 0)
    runtime = queued.once._runtime
    enqueue(queued, "alone", 1)
    runtime.publish_if_no_worker()
    sandbox.sql("INSERT INTO {schema}.holders VALUES ('worker', now(), now() + interval '1 h')")
    enqueue(queued, "served", 1)
    runtime.publish_if_no_worker()
    runtime.close()
    assert sandbox.redis.llen("celery") == 1


def test_a_sender_without_workers_fills_one_window_of_each_queue(queued, sandbox):
    for n in range(FIRST_SIZE + 20):
        queued.job.delay(f"n{n}", "")
    queued.job.apply_async(("last", ""), queue="other")
    assert (sandbox.redis.llen("celery"), sandbox.redis.llen("other")) == (FIRST_SIZE, 1)


def test_senders_without_workers_share_one_window(queued, sandbox):
    enqueue(queued, "backlog", 5 * FIRST_SIZE)
    for n in range(4):
        queued.job.delay(f"n{n}", "")
        queued.job.apply_async((f"other{n}", ""), queue="other")
        queued.once._runtime.close()  # the next call is as a new process's
    assert (sandbox.redis.llen("celery"), sandbox.redis.llen("other")) == (FIRST_SIZE, 4)

    sandbox.redis.delete("celery")
    queued.job.delay("after a loss", "")
    assert 0 < sandbox.redis.llen("celery") <= 2 * FIRST_SIZE
