"""Flow control over two workers. Each has a queue of its own, so that both must take part."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
from celery import group

from onceproof.config.local.programs import postgres_folder
from support.sending import straight
from support.waiting import PATIENCE, eventually

QUEUES = ("left", "right")


class Site:
    def __init__(self, sandbox):
        self.sandbox, self.ledger = sandbox, sandbox.ledger
        self.tasks = sandbox.load("apps.flowing")
        self.once = self.tasks.once
        self.start_workers()

    def start_workers(self):
        self.workers = [
            self.sandbox.worker("apps.flowing", pool="prefork", args=["-Q", queue], wait=False)
            for queue in QUEUES
        ]
        for worker in self.workers:
            worker.wait_ready()

    def enqueue(self, task, numbers):
        self.once.enqueue_many(on_both(task.s(n) for n in numbers))

    def send_straight(self, task, numbers):
        """No relay sees these, so only a worker can hold them."""
        for signature in on_both(task.s(n) for n in numbers):
            straight(signature)

    def wait_until_held(self, name, count):
        query = "SELECT count(*) FROM {schema}.outbox WHERE state = 'held' AND key ^@ %s"
        eventually(lambda: self.sandbox.sql(query, [f"{name}:"]) == [(count,)], f"{count} held")

    def states(self, name):
        query = "SELECT state, count(*) FROM {schema}.operations WHERE key ^@ %s GROUP BY 1"
        return dict(self.sandbox.sql(query, [f"{name}:"]))

    def wait_until_ended(self, name):
        eventually(lambda: not self.states(name).keys() & {"pending", "running"}, f"all of {name}")


def on_both(signatures):
    return [each.set(queue=queue) for each, queue in zip(signatures, cycle(QUEUES))]


def once_each(name, numbers):
    return {f"{name}:{n}": 1 for n in numbers}


@pytest.fixture(scope="module")
def site(open_sandbox, module_sandbox):
    # Results go elsewhere: an AsyncResult that outlives its Redis takes long to give up.
    results = {"CELERY_RESULT_BACKEND": module_sandbox.redis_url}
    with open_sandbox(private_redis=True, env=results) as sandbox:
        yield Site(sandbox)


def test_a_rate_is_shared_by_two_workers_and_outlasts_a_flush(site):
    site.enqueue(site.tasks.hourly, range(4))
    assert len({entry["pid"] for entry in site.ledger.wait_for("hourly", 4)}) == 2
    site.wait_until_ended("hourly")
    site.sandbox.redis.flushall()
    site.send_straight(site.tasks.hourly, range(4, 8))
    site.enqueue(site.tasks.hourly, range(8, 40))
    site.wait_until_held("hourly", 36)
    assert site.ledger.count("hourly") == 4


def test_a_backlog_under_a_rate_all_runs_and_none_early(site):
    began = time.time()
    site.enqueue(site.tasks.paced, range(12))
    times = sorted(entry["at"] for entry in site.ledger.wait_for("paced", 12))
    assert [place for place, at in enumerate(times) if at < began + place // 5] == []


def test_a_pause_holds_on_both_workers_and_through_their_restart(site):
    site.once.operations.pause(site.tasks.mail, by="on-call")
    site.enqueue(site.tasks.mail, range(30))
    site.wait_until_held("mail", 30)
    for worker in site.workers:
        worker.kill()
    site.start_workers()
    site.send_straight(site.tasks.mail, range(30, 34))
    site.wait_until_held("mail", 34)
    assert not site.ledger.counts("mail:")
    site.once.operations.resume(site.tasks.mail, by="on-call")
    site.wait_until_ended("mail")
    assert site.ledger.counts("mail:") == once_each("mail", range(34))


def test_an_outage_makes_few_unknown_and_the_rest_runs_when_it_is_over(site):
    site.tasks.OUTAGE.touch()
    site.enqueue(site.tasks.ship, range(60))
    probes = "SELECT probes FROM {schema}.gates WHERE name = 'task:ship' AND probes > 0"
    eventually(lambda: site.sandbox.sql(probes), "a probe")
    site.tasks.OUTAGE.unlink()
    site.wait_until_ended("ship")
    failed, applied = site.ledger.count("time-out"), site.ledger.counts("ship:")
    # Three trip it. The other worker may begin some until that is written, and probes are few.
    assert 3 <= failed < 30
    assert site.states("ship") == {"outcome_unknown": failed, "succeeded": 60 - failed}
    assert list(applied.values()) == [1] * (60 - failed)


def test_ordered_operations_keep_their_order_through_retries(site):
    site.once.enqueue_many(on_both(site.tasks.hook.s(t, n) for t in "ab" for n in range(7)))
    for tenant in "ab":
        assert [each["n"] for each in site.ledger.wait_for(f"hook {tenant}", 7)] == [*range(7)]


def test_concurrent_senders_of_debounced_calls_all_get_a_run_and_the_last_call_wins(site):
    index, subjects = site.tasks.index, "abcd"

    def send(sender):
        site.tasks.app.set_current()
        results = []
        for turn in range(3):
            order = subjects[:: -1 if sender % 2 else 1]
            site.once.enqueue_many(on_both(index.s(subject, turn) for subject in order))
            results += group(on_both(index.s(subject, turn) for subject in order)).delay().results
        return [result.id for result in results]

    with ThreadPoolExecutor(4) as senders:
        ids = [id_ for some in senders.map(send, range(4)) for id_ in some]
    # Both calls commit together, so however slow the machine is, they merge.
    site.once.enqueue_many(on_both(index.s(s, v) for s in subjects for v in ("stale", "last")))
    site.wait_until_ended("index")
    runs = {subject: site.ledger.entries(f"index {subject}") for subject in subjects}
    for subject, ran in runs.items():
        assert [run["key"] for run in ran] == [f"index:{subject}@{n + 1}" for n in range(len(ran))]
        assert ran[-1]["version"] == "last"
        assert "stale" not in [run["version"] for run in ran]
    answers = {site.tasks.app.AsyncResult(id_).get(PATIENCE) for id_ in ids}
    assert {answer.partition("@")[0] for answer in answers} == {f"index:{s}" for s in subjects}


def test_nothing_is_applied_twice_after_a_restore_under_live_workers(site):
    sandbox, programs = site.sandbox, postgres_folder()
    database = f"--dbname={sandbox.database_url}"
    for worker in site.workers:
        worker.freeze()
    site.enqueue(site.tasks.pay, range(6))
    dumped = sandbox.run(programs / "pg_dump", "--format=custom", "--file=dump", database)
    for worker in site.workers:
        worker.thaw()
    assert dumped.returncode == 0, dumped.stderr
    eventually(lambda: not sandbox.sql("SELECT 1 FROM {schema}.outbox WHERE key ^@ 'pay:'"))

    def restore():  # Postgres may end it to break a deadlock with a relay
        done = sandbox.run(programs / "pg_restore", "--clean", "-1", database, "dump")
        assert done.returncode == 0, done.stderr
        return True

    eventually(restore)
    site.wait_until_held("pay", 6)
    site.enqueue(site.tasks.pay, (6, 7))
    eventually(lambda: site.states("pay") == {"pending": 6, "succeeded": 2}, "the new ones")
    assert site.ledger.counts("pay:") == once_each("pay", range(8))


def test_a_message_that_meets_a_half_restored_table_is_not_answered_as_a_failure(site):
    sql, table = site.sandbox.sql, "{schema}.operations"
    made = site.once.enqueue(site.tasks.note.s().set(queue=QUEUES[0], countdown=3600))
    sql(f"ALTER TRIGGER check_transition ON {table} RENAME TO not_yet_made")
    sql(f"UPDATE {table} SET key = 'not yet copied', due_at = now() WHERE key = %s", [made.key])
    sql("UPDATE {schema}.outbox SET since = now() WHERE key = %s", [made.key])
    site.workers[0].wait_for_log("a restore is under way")
    assert not site.tasks.app.AsyncResult(made.task_id).ready()
    sql(f"UPDATE {table} SET key = %s WHERE key = 'not yet copied'", [made.key])
    sql(f"ALTER TRIGGER not_yet_made ON {table} RENAME TO check_transition")
    assert site.tasks.app.AsyncResult(made.task_id).get(PATIENCE) is None
