"""The application's side of a storm: it sends, repeats itself, signals, cancels and approves."""

import itertools
import re
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import psycopg

from onceproof import NotFound, StaleDecision, Unavailable
from storm import deploy
from storm.chaos import flows, landings
from storm.chaos.kinds import DEBOUNCED, KINDS
from storm.chaos.plan import Job
from support.waiting import eventually

_OUTAGES = (Unavailable, psycopg.OperationalError)
_LONGEST_GET = 10.0  # for all callers together, once everything has ended
_WAITERS = """
    SELECT key FROM {schema}.waits WHERE kind = 'signal' AND signalled_at IS NULL
        AND (wakes_at > now() + '0.3 s') IS NOT TRUE
"""


class Sender:
    def __init__(self, sandbox, releases):
        """`releases` has the app's module from before a deploy, and from after it."""
        self._sandbox, self._releases, self._once = sandbox, releases, releases[deploy.OLD].once
        self.jobs, self.flows, self.todos = [], [], []  # only what was sent
        self.landings = []
        self.cancelled = set()
        self.signals = defaultdict(dict)  # by key and data, what `signal()` said, if anything
        self.callers = {}  # for each acknowledged call's task id, its job's key
        self.flow_callers = {}  # for each flow's key, the task id of its result
        self.last_calls = {}  # for each debounced subject, its latest version
        self.subject_callers = {}  # for each task id, its subject and version
        self.pauses = []  # a task, and two times between which it was certainly paused
        self.duplicates = self.delays = self.refused = 0
        self._numbers = itertools.count()

    def send(self, beat):
        for release, module in self._releases.items():
            jobs = [job for job in beat.jobs if job.is_enqueued and job.release == release]
            self._enqueue(module.once, [self._signature(job) for job in jobs])
        self.jobs += beat.jobs
        for job in beat.jobs:
            if not job.is_enqueued:
                self.callers[self._delay(self._signature(job))] = job.key
        for flow in beat.flows:
            self._send_flow(flow)
            self.flows.append(flow)
            self.jobs += flow.members
        for job in beat.duplicates:
            self._await(self._delay(self._signature(job)), job.task, job.key)
            self.duplicates += 1
        for subject in beat.subjects:
            version = self.last_calls[subject] = next(self._numbers)
            call = self._once.app.tasks[DEBOUNCED].s(subject, version)
            self.subject_callers[self._delay(call)] = subject, version
        for todo in beat.todos:
            insist(lambda todo=todo: self._add(todo))
            self.todos.append(todo)
        for todo in beat.landings:
            insist(partial(landings.add, self._once, todo))
            self.landings.append(todo)
        for key in beat.cancelled_landings:
            insist(partial(self._once.todos.cancel, key, by="storm"))
        for key in beat.signals:
            insist(partial(self._signal, key))
        for key in beat.cancels:
            self.cancelled.add(key)
            with suppress(NotFound, Unavailable):
                self._once.operations.cancel(key, by="storm")

    def send_to(self, post, count):
        """Jobs beyond the plan, at_most_once, which only this post's worker gets."""
        keys = [f"mail:{post.name}-{next(self._numbers)}" for _ in range(count)]
        jobs = [Job("mail", key, 0.0, None, None, True, deploy.OLD) for key in keys]
        calls = [self._signature(job).set(queue=post.name) for job in jobs]
        self._enqueue(self._once, calls)
        self.jobs.extend(jobs)

    def pause(self, tasks, seconds):
        for task in tasks:
            insist(partial(self._once.operations.pause, task, by="storm"))
        since = time.monotonic()
        time.sleep(seconds)
        self.pauses += [(task, since, time.monotonic()) for task in tasks]
        for task in tasks:
            insist(partial(self._once.operations.resume, task, by="storm"))

    def approve_plans(self):
        with suppress(*_OUTAGES, StaleDecision):
            waiting = "SELECT key, version FROM {schema}.reviews WHERE state = 'open'"
            for key, version in self._sandbox.sql(waiting):
                self._once.reviews.approve(key, version, by="storm")

    def signal_waiters(self):
        """Those with a time-out are signalled just before it, or just after."""
        with suppress(*_OUTAGES):
            for (key,) in self._sandbox.sql(_WAITERS):
                if all(answer is None for answer in self.signals[key].values()):
                    self._signal(key)

    def get_results(self):
        """By task id, what each caller's `get()` gives. One that would wait is left out."""
        app, got = self._releases[deploy.OLD].app, {}
        awaited = {*self.callers, *self.subject_callers}
        waiting = [*awaited, *self.flow_callers.values()]
        give_up_at = time.monotonic() + _LONGEST_GET
        while True:
            is_last_look = time.monotonic() > give_up_at
            for result in map(app.AsyncResult, waiting):
                if result.ready():
                    value = result.get(propagate=False)
                    told = value if result.successful() else type(value).__name__
                    got[result.id] = result.state, told
            waiting = [task_id for task_id in waiting if task_id not in got]
            # A chord with an unknown member rightly has no result, so flows are not waited for.
            if is_last_look or awaited.isdisjoint(waiting):
                return got
            time.sleep(0.5)

    def count_groups(self):
        groups = [self._once.groups.get(flow.key) for flow in self.flows if flow.shape == "group"]
        return {
            group.key: {state: count for state, count in group.counts.items() if count}
            for group in filter(None, groups)
        }

    def _enqueue(self, once, calls, **grouping):
        for operation in insist(partial(once.enqueue_many, calls, **grouping)):
            self._await(operation.task_id, operation.task, operation.key)

    def _await(self, task_id, task, key):
        if not KINDS[task].ignores_result:
            self.callers[task_id] = key

    def _send_flow(self, flow):
        app = self._releases[deploy.OLD].app
        members = [self._signature(job) for job in flow.members]
        if flow.shape == "lone":
            self.flow_callers[flow.key] = self._delay(flows.follower(app, flow))
        elif flow.shape == "group":
            self._enqueue(self._once, members[:2], group=flow.key)
            self._enqueue(self._once, members[2:], group=flow.key, then=flows.follower(app, flow))
        else:
            self._send_canvas(flow, flows.canvas(app, flow, members))

    def _send_canvas(self, flow, canvas):
        """After an error it was sent whole or not at all, and its first key tells which."""
        first = flow.key if flow.shape == "replace" else flow.members[0].key
        while True:
            try:
                if flow.is_published:
                    self._once.publish(canvas)
                else:
                    self.flow_callers[flow.key] = canvas.clone().apply_async().id
            except Unavailable:
                self.refused += 1
                if insist(partial(self._once.operations.get, first)) is None:
                    time.sleep(0.1)
                    continue
            return

    def _signal(self, key):
        signals, data = self.signals[key], f"signal{next(self._numbers)}"
        signals[data] = None
        try:
            signals[data] = self._once.operations.signal(key, "paid", data)
        except StaleDecision:
            signals[data] = False

    def _add(self, todo):
        params = {"is_honest": todo.is_honest}
        self._once.todos.add("Deliver", pipeline=todo.pipeline, key=todo.key, params=params)

    def _signature(self, job):
        arguments = job.key, job.seconds, job.mishap, job.concurrency_key
        return deploy.signature(self._releases[job.release].app, job.release, job.task, *arguments)

    def _delay(self, signature):
        """Its task id. It is sent again only after an error, and as that error says."""
        options = {}

        def attempt():
            try:
                return signature.apply_async(**options).id
            except Unavailable as error:
                self.refused += 1
                if advice := re.search(r"pass task_id='(.+?)'", str(error)):
                    options["task_id"] = advice[1]
                raise

        self.delays += 1
        return insist(attempt)


def insist(call):
    """The call's result, once Postgres is there to give it."""

    def attempt():
        try:
            return [call()]
        except _OUTAGES:
            return None

    return eventually(attempt, "Postgres to come back", timeout=300)[0]
