"""The application's side of a storm: it sends, repeats itself, cancels and approves."""

import itertools
from contextlib import suppress
from functools import partial

import psycopg
import redis
from kombu.exceptions import OperationalError

from onceproof import NotFound, StaleDecision, Unavailable
from storm import deploy
from storm.chaos.plan import Job
from support.waiting import eventually

_OUTAGES = (Unavailable, psycopg.OperationalError)


class Sender:
    def __init__(self, sandbox, releases):
        """`releases` has the app's module from before a deploy, and from after it."""
        self._sandbox, self._releases, self._once = sandbox, releases, releases[deploy.OLD].once
        self.jobs, self.todos = [], []  # only what was sent
        self.cancelled = set()
        self.duplicates = 0
        self._numbers = itertools.count()

    def send(self, beat):
        for release, module in self._releases.items():
            jobs = [job for job in beat.jobs if job.through_outbox and job.release == release]
            insist(partial(module.once.enqueue_many, [self._signature(job) for job in jobs]))
        self.jobs += beat.jobs
        for job in beat.jobs:
            if not job.through_outbox:
                self._delay(job)
        self.duplicates += sum(map(self._delay, beat.duplicates))
        for todo in beat.todos:
            insist(lambda todo=todo: self._add(todo))
            self.todos.append(todo)
        for key in beat.cancels:
            self.cancelled.add(key)
            with suppress(NotFound, Unavailable):
                self._once.operations.cancel(key, by="storm")

    def send_to(self, post, count):
        """Jobs beyond the plan, at_most_once, which only this post's worker gets."""
        keys = [f"mail:{post.name}-{next(self._numbers)}" for _ in range(count)]
        jobs = [Job("mail", key, 0.0, None, None, True, deploy.OLD) for key in keys]
        calls = [self._signature(job).set(queue=post.name) for job in jobs]
        insist(partial(self._once.enqueue_many, calls))
        self.jobs.extend(jobs)

    def approve_plans(self):
        with suppress(*_OUTAGES, StaleDecision):
            waiting = "SELECT key, version FROM {schema}.reviews WHERE state = 'open'"
            for key, version in self._sandbox.sql(waiting):
                self._once.reviews.approve(key, version, by="storm")

    def repeat_unrecorded_delays(self):
        """Until it is claimed, `.delay()` is only as durable as Redis. Returns how many."""
        keys = [job.key for job in self.jobs if not job.through_outbox]
        query = "SELECT key FROM {schema}.operations WHERE key = ANY(%s)"
        missing = set(keys) - {key for (key,) in insist(lambda: self._sandbox.sql(query, [keys]))}
        for job in self.jobs:
            if job.key in missing:
                insist(partial(self._releases[job.release].once.enqueue, self._signature(job)))
        return len(missing)

    def _add(self, todo):
        params = {"is_honest": todo.is_honest}
        self._once.todos.add("Deliver", pipeline=todo.pipeline, key=todo.key, params=params)

    def _signature(self, job):
        arguments = job.key, job.seconds, job.mishap, job.concurrency_key
        return deploy.signature(self._releases[job.release].app, job.release, job.task, *arguments)

    def _delay(self, job):
        try:
            self._signature(job).apply_async(retry=False)
        except (OperationalError, redis.RedisError, OSError):
            return False
        return True


def insist(call):
    """The call's result, once Postgres is there to give it."""

    def attempt():
        try:
            return [call()]
        except _OUTAGES:
            return None

    return eventually(attempt, "Postgres to come back", timeout=300)[0]
