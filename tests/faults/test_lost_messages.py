"""A message that waits is never copied, and one that is lost is sent again, on each broker."""

import json
import time

import pytest
from kombu.exceptions import ChannelError

from support.infrastructure import RabbitMQ
from support.programs import needs
from support.sending import straight
from support.waiting import eventually

APP, TTL = "apps.queued", 1.5
RABBITMQ = needs("rabbitmq-server", "epmd")


class Site:
    def __init__(self, sandbox):
        self.sandbox, self.tasks = sandbox, sandbox.load(APP)
        self.once, self.ledger = self.tasks.once, sandbox.ledger

    def worker(self):
        return self.sandbox.worker(APP, pool="prefork", concurrency=1)

    def enqueue(self, *names, task="job", **options):
        calls = [self.tasks.app.tasks[task].s(name).set(**options) for name in names]
        self.once.enqueue_many(calls)

    def wait_until_sent(self, name):
        sent = "SELECT 1 FROM {schema}.outbox WHERE key = %s AND sent_at IS NOT NULL"
        eventually(lambda: self.sandbox.sql(sent, [name]), f"{name} to be sent")

    def lose_next(self):
        with self.tasks.app.connection() as connection:
            message = eventually(
                lambda: connection.default_channel.basic_get(self.queue, no_ack=True)
            )
            return message.headers["operation_key"]

    @property
    def queue(self):
        return self.tasks.app.conf.task_default_queue

    def depth(self):
        with self.tasks.app.connection() as connection:
            try:
                return connection.default_channel.queue_declare(self.queue, passive=True)[1]
            except ChannelError:  # how Redis says that it is empty
                return 0

    def resends(self, name):
        return self.sandbox.sql("SELECT resends FROM {schema}.outbox WHERE key = %s", [name])[0][0]

    def finish(self, *names):
        for name in names:
            self.ledger.wait_for(f"ran {name}")
        eventually(lambda: not self.sandbox.sql("SELECT 1 FROM {schema}.outbox"), "an empty outbox")
        assert [self.ledger.count(f"ran {name}") for name in names] == [1] * len(names)
        return [self.ledger.count(f"arrived {name}") for name in names]


@pytest.fixture(scope="module")
def rabbitmq(module_sandbox):
    return RabbitMQ(module_sandbox).start()


@pytest.fixture(
    scope="module",
    params=[
        "redis",
        pytest.param("classic", marks=RABBITMQ),
        pytest.param("quorum", marks=RABBITMQ),
    ],
)
def site(request, open_sandbox):
    conf = {"task_default_queue": request.param, "task_ignore_result": True}
    with open_sandbox(env={"ONCEPROOF_LEASE_TTL": str(TTL)}) as sandbox:
        if request.param != "redis":
            arguments = {"classic": {"x-max-priority": 9}, "quorum": {"x-queue-type": "quorum"}}
            sandbox.env.update(
                CELERY_BROKER_URL=request.getfixturevalue("rabbitmq").url,
                ONCEPROOF_LEASE_URL=sandbox.redis_url,
                QUEUE_ARGUMENTS=json.dumps(arguments[request.param]),
            )
        sandbox.env["QUEUED_CONF"] = json.dumps(conf)
        site = Site(sandbox)
        site.running = site.worker()
        yield site


def names(prefix, count):
    return [f"{prefix}{n}" for n in range(count)]


def test_nothing_that_waits_is_copied(site):
    """Behind a long job, in the worker's prefetch, for a rate limit, or passed by a priority."""
    low, high, limited = names("low", 8), names("high", 3), names("limited", 3)
    is_redis = site.queue == "redis"
    with site.ledger.hold("long") as gate:
        site.enqueue("long")
        gate.wait_for_arrival()
        site.enqueue(*limited, task="limited")
        site.enqueue(*low, priority=9 if is_redis else 0)
        site.wait_until_sent(low[-1])
        site.enqueue(*high, priority=0 if is_redis else 9)
        time.sleep(2.5 * TTL)
    assert set(site.finish("long", *low, *high, *limited)) == {1}


def fill_the_prefetch(site, prefix):
    """One runs, and four are in reserve."""
    site.enqueue(*names(prefix, 5))
    site.ledger.wait_for(f"arrived {prefix}4")


def test_a_message_that_a_later_one_overtakes_is_sent_again_while_its_queue_is_busy(site):
    with site.ledger.hold("later") as later:
        with site.ledger.hold("first0"):
            fill_the_prefetch(site, "first")
            site.enqueue("lost")
            site.wait_until_sent("lost")
            assert site.lose_next() == "lost"
            site.enqueue("later", *names("behind", 8))
            site.wait_until_sent("later")
        later.wait_for_arrival()
        eventually(lambda: site.resends("lost"), "the lost message to be sent again")
        assert site.ledger.count("arrived behind7") == 0
    assert set(site.finish("lost", "later", *names("behind", 8))) == {1}


def test_a_message_is_missed_as_soon_as_the_next_of_its_batch_arrives(site):
    batch = names("batch", 10)
    with site.ledger.hold("batch1") as second:
        with site.ledger.hold("ahead0"):
            fill_the_prefetch(site, "ahead")
            site.enqueue(*batch)
            site.wait_until_sent(batch[-1])
            assert site.lose_next() == "batch0"
        second.wait_for_arrival()
        eventually(lambda: site.resends("batch0"), "the lost message to be sent again")
    assert set(site.finish(*batch)) == {1}


def test_our_last_message_is_missed_though_other_senders_keep_the_queue_busy(site):
    with site.ledger.hold("full0"):
        fill_the_prefetch(site, "full")
        site.enqueue("last")
        site.wait_until_sent("last")
        site.tasks.plain.delay("theirs")
        site.tasks.plain.delay("theirs")
        assert site.lose_next() == "last"
        eventually(lambda: site.depth() > 2, "a marker")
        blocking = site.ledger.hold("blocking")
        for _ in range(8):
            site.tasks.plain.delay("blocking")
    with blocking:
        eventually(lambda: site.resends("last"), "the lost message to be sent again")
        assert site.ledger.count("arrived blocking") < 8
    assert site.finish("last") == [1]
    site.ledger.wait_for("ran blocking", 8)


def test_a_worker_whose_main_loop_hangs_gives_up_what_it_has_not_begun(site):
    calls = names("hung", 4)
    with site.ledger.hold("hung0") as body, site.ledger.hold("receiving hung3", first=1) as loop:
        site.enqueue(*calls[:3])
        body.wait_for_arrival()
        site.ledger.wait_for("arrived hung2")
        site.enqueue(calls[3])
        loop.wait_for_arrival()
        other = site.worker()
        for name in calls[1:]:
            site.ledger.wait_for(f"ran {name}")
        site.running.wait_for_log("main loop has stood still")
    assert site.finish(*calls)[0] == 1
    assert "stood still" not in other.output()
    other.begin_warm_stop()
    other.wait_exit()


def test_a_worker_that_is_told_to_stop_hands_back_what_it_has_not_begun(site):
    with site.ledger.hold("stop0") as gate:
        fill_the_prefetch(site, "stop")
        gate.wait_for_arrival()
        stopping = site.running
        stopping.begin_warm_stop()
        # No other worker lives, so it has published them itself.
        eventually(lambda: site.depth() == 4)
        site.running = site.worker()
        site.ledger.wait_for("ran stop4")
        assert stopping.running
    stopping.wait_exit()
    assert site.finish(*names("stop", 5)) == [1, 2, 2, 2, 2]


def test_what_a_killed_worker_held_goes_to_the_next(site):
    with site.ledger.hold("in the way") as gate:
        site.tasks.plain.delay("in the way")
        gate.wait_for_arrival()
        site.enqueue(*names("held", 2))
        held = "SELECT 1 FROM {schema}.outbox WHERE holder IS NOT NULL"
        eventually(lambda: len(site.sandbox.sql(held)) == 2, "the worker to report")
        site.running.kill()
    site.running = site.worker()
    site.finish(*names("held", 2))


def test_a_message_that_begins_no_attempt_uses_up_no_rate_limit(site):
    """Comes last, since it leaves a call waiting."""
    site.enqueue("tomorrow", task="hourly", countdown=86_400)
    straight(site.tasks.hourly.s("tomorrow"))
    site.ledger.wait_for("arrived tomorrow")
    site.enqueue("today", task="hourly")
    site.ledger.wait_for("ran today")
