"""The part of `doctor` that asks Celery: the broker, Redis, the result backend and the workers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import redis

from ...jobs.admin.doctor import Finding, Level, fine, or_else, problem
from ...jobs.admin.overview import Obstacle, Stuck
from ...jobs.base.escaping import quoted
from ...jobs.base.phrases import counted, listed
from ...jobs.base.text import describe
from ...jobs.pipelines.values import TodoState
from ...models.admin import diagnostics
from ...models.states import State
from .. import inspect_command
from ..messages import failover, redis_client
from ..patches.consumer import ask_workers
from ..runtime import Runtime

Reports = Mapping[str, Mapping[str, Any]]

_CONNECT_TIMEOUT = 5.0
_MOST_TASKS = 1_000


class Servers:
    """Each check notes the Redis that it reached, for `eviction`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._app = runtime.app
        self._memory: dict[str, Mapping[str, Any]] = {}

    def broker(self) -> Finding:
        def ask() -> str:
            options = {"socket_timeout": _CONNECT_TIMEOUT, "max_retries": 0}
            with self._app.connection_for_write(
                connect_timeout=_CONNECT_TIMEOUT, transport_options=options
            ) as connection:
                failover.connect(self._app, connection)
                if connection.transport.driver_type == "redis":
                    self._note(connection.default_channel.client)
                return f"{connection.transport.driver_type} at {connection.host} answers."

        return _tried("broker", "The broker", ask, "Start it, or correct broker_url.")

    def leases(self) -> Finding:
        def ask() -> str:
            client = redis_client.connect(self._app, self._runtime.settings)
            prefix = redis_client.key_prefix(self._app, self._runtime.settings)
            client.set(f"{prefix}:doctor", "", px=1)
            return f"Redis at {self._note(client)} takes writes."

        return _tried("leases", "The lease store", ask, "Start Redis, or correct lease_url.")

    def result_backend(self) -> Finding:
        def ask() -> str:
            backend = self._app.backend
            backend.ensure_chords_allowed()
            if hasattr(client := getattr(backend, "client", None), "connection_pool"):
                self._note(client)
            backend.get_task_meta("onceproof-doctor", cache=False)
            return "It answers, and can join chords."

        fix = "Set result_backend, for example to the broker's Redis URL."
        if str(self._app.conf.result_backend or "rpc:").startswith(("rpc:", "disabled")):
            return fine("result-backend", "None keeps results, so chords need guarded members.")
        return _tried("result-backend", "The result backend", ask, f"Start it. Or: {fix}")

    def eviction(self) -> list[Finding]:
        evicting = [
            problem(
                "eviction",
                f"Redis at {address} has the eviction policy {policy}. When it is full it drops "
                "leases and results, and plain tasks' messages, which nothing can bring back.",
                "Set maxmemory-policy noeviction in Redis.",
            )
            for address, memory in self._memory.items()
            if (policy := memory.get("maxmemory_policy", "noeviction")) != "noeviction"
        ]
        return or_else(evicting, fine("eviction", "Redis evicts nothing.")) if self._memory else []

    def _note(self, client: Any) -> str:
        given = client.connection_pool.connection_kwargs
        address = given.get("path") or f"{given.get('host', 'its master')}:{given.get('port', '')}"
        client.ping()
        with suppress(redis.ResponseError):  # an access list or a proxy may withhold INFO
            self._memory[address] = client.info("memory")
        return str(address).rstrip(":")


def _tried(check: str, what: str, ask: Callable[[], str], fix: str) -> Finding:
    try:
        return fine(check, ask())
    except Exception as error:
        return problem(check, f"{what} does not work: {describe(error).splitlines()[0]}", fix)


def workers(runtime: Runtime, timeout: float, stuck: list[Stuck]) -> list[Finding]:
    """What Postgres already knows to be `stuck` is not told again."""
    try:
        replies = ask_workers(runtime.app, inspect_command.COMMAND, timeout)
    except Exception as error:  # not every broker has remote control
        return [Finding("workers", Level.NOTE, f"They cannot be asked: {describe(error)}")]
    ours, installation = {}, runtime.database.verify()
    findings = []
    for name, reply in sorted(replies.items()):
        if reply.get("installation", "") in (installation, None):
            ours[name] = reply
        else:
            message = f"{name} has no Onceproof, or uses another database or schema."
            findings.append(Finding("workers", Level.NOTE, message, "Give it queues of its own."))
    # A solo worker cannot answer while it works, so silence alone proves little.
    sure = Level.PROBLEM if ours or not runtime.overview.status().relay_is_live else Level.NOTE
    if not ours:
        message = f"No worker answered within {timeout:g} s."
        findings.append(Finding("workers", sure, message, "Start one, or raise --timeout."))
    answered = fine("workers", f"{counted(len(ours), 'worker')} answered, with healthy loops.")
    findings += or_else(_loops(ours), answered) if ours else []
    findings += _pipelines(runtime, ours, sure)
    return findings + list(_unserved(runtime, ours, stuck) if ours else ())


def _loops(reports: Reports) -> Iterator[Finding]:
    for worker, report in reports.items():
        for name, health in report["loops"].items():
            if health["error"]:
                message = f"The loop {name!r} of {worker} fails: {health['error']}"
                yield problem("workers", message, "Mend the cause. The loop keeps trying.")


def _pipelines(runtime: Runtime, reports: Reports, level: Level) -> list[Finding]:
    defined = runtime.pipelines.registry.all()
    in_use = {
        pipeline
        for pipeline, state in runtime.pipelines.inspection.counts()
        if not TodoState(state).is_final
    }
    wanted = in_use | defined.keys()
    missing = [
        Finding(
            "pipelines",
            level,
            f"No worker knows the pipeline {name!r}"
            + (", and todos wait for it." if name in in_use else "."),
            "Start a worker that defines it, or restart the workers that predate it.",
        )
        for name in sorted(wanted - _all_of(reports, "pipelines"))
    ]
    known = fine("pipelines", f"Workers know {listed(sorted(wanted))}.")
    return or_else(missing, known) if wanted else []


def _unserved(runtime: Runtime, reports: Reports, stuck: list[Stuck]) -> Iterator[Finding]:
    def told(obstacle: Obstacle) -> set[str]:
        return {each.name for each in stuck if each.obstacle is obstacle}

    waiting = {cause.task for cause in runtime.overview.causes(State.PENDING, _MOST_TASKS)}
    for task in sorted(waiting - _all_of(reports, "tasks") - told(Obstacle.UNKNOWN_TASK)):
        if not task.startswith("onceproof."):
            message = f"Operations wait for the guarded task {task!r}, which no worker knows."
            yield problem("tasks", message, "Deploy it, or cancel them with `ops cancel --task`.")
    # A worker that is too busy to answer has left word of its queues.
    served = _all_of(reports, "queues") | runtime.overview.served_queues()
    used = diagnostics.queues_sent_to(runtime.database)
    for queue in sorted(used - served - told(Obstacle.UNSERVED_QUEUE)):
        message = f"Operations wait in the queue {queue!r}, which no worker consumes."
        yield problem("queues", message, f"Start a worker with -Q {quoted(queue)}.")


def _all_of(reports: Reports, what: str) -> set[str]:
    return {name for report in reports.values() for name in report[what]}
