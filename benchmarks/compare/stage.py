"""Private servers with durable commits, and the contenders on them."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psycopg
import redis

from onceproof.config.local.child import Child
from onceproof.config.local.postgres import LocalPostgres
from onceproof.config.local.redis import LocalRedis

from . import usage

BENCHMARKS = Path(__file__).parent.parent
WARM_UP = 300


def shared_postgres():
    return LocalPostgres(durable=True, settings={"max_connections": 1000})


@contextmanager
def side_by_side(postgres, contenders, warm_up=WARM_UP):
    """Stages whose workers are warm and stopped, so that they can take turns with no gap."""
    with ExitStack() as stack:
        stages = []
        for contender in contenders:
            stages.append(stage := stack.enter_context(Stage(postgres, contender)))
            stage.warm_up(warm_up)
            stage.signal_workers(signal.SIGSTOP)
        yield stages


class Drained(NamedTuple):
    rate: float
    # Milliseconds of CPU for each job.
    workers: float
    postgres: float
    redis: float


class Stage:
    """A contender with a database and a Redis of its own."""

    def __init__(self, postgres, contender):
        self.postgres = postgres
        self.contender = contender
        self.database = f"bench_{uuid.uuid4().hex}"
        self.database_url = f"{self.postgres.url.rpartition('/')[0]}/{self.database}"
        self.workers = []
        self._next_number = 0
        self._effects_a_job = contender.settings.get("steps", 1)
        self._redis_server = LocalRedis()

    def __enter__(self):
        self._redis_server.start()
        self.redis = redis.Redis.from_url(self._redis_server.url)
        self._environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("CELERY_", "ONCEPROOF_"))},
            "BENCH_DATABASE_URL": self.database_url,
            "BENCH_REDIS_URL": self._redis_server.url,
            "BENCH_SETTINGS": json.dumps(self.contender.settings),
        }
        if self.contender.source:
            self._environment["PYTHONPATH"] = str(self.contender.source)
        self.administer(f"CREATE DATABASE {self.database}")
        self.drive("prepare")
        return self

    def __exit__(self, *_):
        self.kill_workers()
        self._redis_server.close()
        self.administer(f"DROP DATABASE {self.database} WITH (FORCE)")

    def administer(self, statement):
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            connection.execute(statement)

    def sql(self, statement):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    def drive(self, verb, count=None):
        """Has the system do something, in a process of its own, with `count` unused numbers."""
        numbers = []
        if count:
            numbers = [str(self._next_number), str(self._next_number + count)]
            self._next_number += count
        done = subprocess.run(
            self._command(verb, *numbers),
            cwd=BENCHMARKS,
            env=self._environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            sys.exit(f"{self.contender.label} failed at {verb}:\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1])

    def start_workers(self):
        self.workers = [
            Child(
                self.contender.label,
                self._command("work", f"worker{number}"),
                log=self.postgres.folder / f"{self.database}-{number}.log",
                cwd=BENCHMARKS,
                env=self._environment,
            )
            for number in range(self.contender.workers)
        ]

    def warm_up(self, jobs=WARM_UP):
        self.start_workers()
        self.drive("many", jobs)
        self.effects(jobs * self._effects_a_job)
        self.wait_until_idle()

    def wait_until_idle(self):
        """Until each uses under a sixth of a core, so that the slowest has finished starting."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            before = self.cpu_seconds()
            time.sleep(0.3)
            if self.cpu_seconds() - before < 0.05 * len(self.workers):
                return

    def signal_workers(self, number):
        for worker in self.workers:
            worker.signal_group(number)

    def kill_workers(self):
        self.signal_workers(signal.SIGKILL)
        for worker in self.workers:
            worker.stop()
        self.workers = []

    def effects(self, count):
        """Waits for that many, and takes them: (number, time) in their order."""
        seen, seen_at = 0, time.monotonic()
        while (applied := self.redis.llen("effects")) < count:
            if applied != seen:
                seen, seen_at = applied, time.monotonic()
            if time.monotonic() - seen_at > 120 or not all(w.running for w in self.workers):
                sys.exit(f"{self.contender.label} stalled:\n{self.workers[0].last_words()}")
            time.sleep(0.05)
        entries = self.ledger()
        self.redis.delete("effects")
        if len({number for number, _ in entries}) != count:
            sys.exit(f"{self.contender.label} did not apply each of {count} effects.")
        return entries

    def ledger(self):
        entries = (entry.decode().split() for entry in self.redis.lrange("effects", 0, -1))
        return [(number, float(at)) for number, at in entries]

    @contextmanager
    def turn(self):
        """Lets stopped workers run. What they put off is paid for in their next turn."""
        self.signal_workers(signal.SIGCONT)
        yield
        self.signal_workers(signal.SIGSTOP)

    def drain(self, jobs):
        """Of a backlog made while the workers were stopped, so the clock covers all their work."""
        before, started = self._cpu_seconds_of_each(), time.time()
        with self.turn():
            seconds = self.effects(jobs * self._effects_a_job)[-1][1] - started
        readings = zip(before, self._cpu_seconds_of_each(), strict=True)
        *workers, postgres, redis = (now - then for then, now in readings)
        for worker, spent in zip(self.workers, workers, strict=True):
            if jobs >= 1000 and spent < seconds / 50:
                print(f"A worker of {self.contender.label} was idle:", file=sys.stderr)
                print(worker.last_words(), file=sys.stderr)
        costs = (spent / jobs * 1000 for spent in (sum(workers), postgres, redis))
        return Drained(jobs / seconds, *costs)

    def cpu_seconds(self):
        return sum(usage.cpu_seconds(worker.pid) for worker in self.workers)

    def postgres_seconds(self):
        return usage.cpu_seconds(self.postgres.child.pid)

    def memory(self):
        """In MiB, the resident set of a prefork worker's main process and its largest child's."""
        [worker] = self.workers
        pool = max(map(usage.resident_mib, usage.children_of(worker.pid)))
        return {"main process": usage.resident_mib(worker.pid), "pool process": pool}

    def memory_of_each(self):
        return [usage.resident_mib(worker.pid) for worker in self.workers]

    def _cpu_seconds_of_each(self):
        children = *self.workers, self.postgres.child, self._redis_server.child
        return [usage.cpu_seconds(child.pid) for child in children]

    def _command(self, *words):
        return [sys.executable, "-m", "compare.systems", self.contender.module, *words]
