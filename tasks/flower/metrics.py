"""Onceproof's part of Flower's /metrics. That page is public, so no label holds a user's data."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import TYPE_CHECKING, Any

from flower.views.monitor import Metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...jobs.admin.event_counter import EventCounter
from ...jobs.admin.holds import OF_TASKS, Holds
from ...jobs.base.text import describe
from ...jobs.pipelines.values import TodoState
from ...models.outbox import MessageState, Obstacle
from ..messages import routes
from ..patches.tasks import default_options
from ..task import OnceTask

if TYPE_CHECKING:
    from ..services import Services

logger = logging.getLogger("onceproof")

_FRESH_FOR = 5.0
# Within Prometheus's default timeout, so that Flower's own metrics outlast a stalled Postgres.
_LONGEST_WAIT = 4.0
_COUNTED = {
    "replays": ("operation.replayed", "Duplicates that were answered from the record."),
    "unknowns": ("operation.outcome_unknown", "Times that an outcome became unknown."),
    "failures": ("operation.failed", "Times that an operation ended failed."),
    "aborts": ("operation.aborted", "Workflows that ended aborted."),
    "conflicts": ("operation.conflict", "Calls refused because their key had other arguments."),
    "late_results": ("operation.late_result", "Successes of attempts that had been replaced."),
}


class Readings:
    """A Prometheus collector. It is asked on Tornado's loop, so it only hands over what it has."""

    def __init__(self, services: "Services") -> None:
        self._services = services
        tasks = services.app.tasks.items()
        self._counter = EventCounter([name for name, task in tasks if isinstance(task, OnceTask)])
        self._thread = ThreadPoolExecutor(1, "onceproof-metrics")
        self._reading: asyncio.Future[list[Metric]] | None = None
        self._asked_at = 0.0
        self._latest: list[Metric] = []
        self._problem: str | None = None

    def collect(self) -> Iterable[Metric]:
        up = _gauge("up", "Whether Postgres could be read.", bool(self._latest))
        return [up, *self._latest]

    async def refresh(self) -> None:
        now = time.monotonic()
        if self._reading is None or (self._reading.done() and now > self._asked_at + _FRESH_FOR):
            self._asked_at = now
            self._reading = asyncio.wrap_future(self._thread.submit(self._read))
        done, _ = await asyncio.wait([self._reading], timeout=_LONGEST_WAIT)
        self._latest = done.pop().result() if done else []

    def _read(self) -> list[Metric]:
        try:
            metrics, self._problem = [*self._levels(), self._due_work(), *self._counters()], None
        except Exception as error:
            if (problem := describe(error)) != self._problem:
                logger.warning("Onceproof's metrics cannot be read: %s", problem)
            metrics, self._problem = [], problem
        return metrics

    def _due_work(self) -> Metric:
        """A sender can make up any name, so queues that nobody knows are counted as one."""
        app, overview = self._services.app, self._services.runtime.overview
        known = {*_routed_queues(app), *app.amqp.queues, *overview.served_queues()} - {None}
        counts = Counter(dict.fromkeys([*map(str, known), "other"], 0))
        for queue, number in overview.due_work().items():
            name = queue or app.conf.task_default_queue
            counts[name if name in known else "other"] += number
        meaning = "Messages that are due, in the broker or with a worker."
        metric = GaugeMetricFamily("onceproof_due_work", meaning, labels=["queue"])
        for name, number in sorted(counts.items()):
            metric.add_metric([name], number)
        return metric

    def _levels(self) -> Iterator[Metric]:
        runtime = self._services.runtime
        status = runtime.overview.status()
        todos = Counter(dict.fromkeys(map(str, TodoState), 0))
        for (_, state), number in runtime.pipelines.inspection.counts().items():
            todos[state] += number
        operations = {state: count.number for state, count in status.operations.items()}
        messages = {state: count.number for state, count in status.outbox.items()}
        ages: dict[str, float] = {
            MessageState.DUE: status.oldest_due or 0.0,
            MessageState.SENT: status.oldest_sent or 0.0,
        }
        yield _by_state("operations", "Operations. Large counts are estimates.", operations)
        yield _by_state("outbox_messages", "Messages in the outbox.", messages)
        yield _by_state("outbox_age_seconds", "How long the oldest message has waited.", ages)
        waiting = GaugeMetricFamily(
            "onceproof_waiting", "Pending operations that are no backlog.", labels=["kind"]
        )
        for kind, count in status.waiting.items():
            waiting.add_metric([kind], count.number)
        yield waiting
        yield _by_state("todos", "Todos.", todos)
        yield _gauge("open_reviews", "Reviews that wait for a person.", status.open_reviews)
        yield _gauge("relay_live", "Whether any worker's relay is running.", status.relay_is_live)
        stuck = GaugeMetricFamily(
            "onceproof_stuck",
            "Calls that cannot go on, at the least.",
            labels=["reason"],
        )
        for obstacle in Obstacle:
            number = sum(each.number for each in status.stuck if each.obstacle is obstacle)
            stuck.add_metric([obstacle], number)
        yield stuck
        yield from self._held(status.held)

    def _held(self, held: Holds) -> Iterator[Metric]:
        """A rate key holds a user's data, and there may be any number: they are only counted."""
        ours, labels = self._counter.tasks, ["task", "reason"]
        is_held = GaugeMetricFamily("onceproof_task_held", "1 while it is held.", labels=labels)
        waiting = GaugeMetricFamily(
            "onceproof_held_operations", "Pending operations of held tasks.", labels=labels
        )
        found: Counter[tuple[str, str]] = Counter()
        for it in held.tasks:
            found[it.name if it.name in ours else "other", it.reason] += it.waiting
        for series in product(sorted(ours), OF_TASKS):
            is_held.add_metric(series, series in found)
            waiting.add_metric(series, found[series])
        keys = GaugeMetricFamily(
            "onceproof_held_rate_keys",
            "Those that are throttled or have a line.",
            labels=["reason"],
        )
        for reason, number in held.key_counts.items():
            keys.add_metric([reason], number)
        yield from (is_held, waiting, keys)

    def _counters(self) -> Iterator[Metric]:
        counted = self._counter
        counted.catch_up(self._services.runtime.database)
        # Zeros too: Prometheus cannot see the first rise of a series that did not exist.
        for name, (event_type, meaning) in _COUNTED.items():
            counter = CounterMetricFamily(f"onceproof_{name}", meaning, labels=["task"])
            for task in sorted(counted.tasks):
                counter.add_metric([task], counted.by_type_and_task[event_type, task])
            yield counter
        verdicts = CounterMetricFamily("onceproof_verdicts", "Judged runs.", labels=["verdict"])
        verdicts.add_metric(["passed"], counted.verdicts[True])
        verdicts.add_metric(["failed"], counted.verdicts[False])
        yield verdicts


class MetricsPage(Metrics):
    def initialize(self, readings: Readings) -> None:
        self._readings = readings

    async def get(self) -> None:
        await self._readings.refresh()
        await super().get()


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"onceproof_{name}", meaning, value=float(value))


def _routed_queues(app: Any) -> set[str | None]:
    """Where the app sends its guarded tasks, if their names alone decide."""
    if not routes.are_static(app):
        return set()
    route = app.amqp.router.route
    return {
        routes.destination(app, route(default_options(task), name, (), {}, task))[0]
        for name, task in list(app.tasks.items())
        if isinstance(task, OnceTask)
    }


def _by_state(name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"onceproof_{name}", meaning, labels=["state"])
    for state, value in values.items():
        gauge.add_metric([state], value)
    return gauge
