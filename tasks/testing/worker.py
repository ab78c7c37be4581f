"""What a worker does, on the test's own thread: relay, sweep, and hand messages to Celery."""

import heapq
import itertools
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from celery.exceptions import Reject
from celery.result import denied_join_result
from celery.utils.imports import symbol_by_name
from celery.utils.time import maybe_make_aware
from celery.worker import state

from ...jobs.definitions.options import NO_END
from ...jobs.errors import SetupError
from ...jobs.snapshots import Operation
from ..messages.envelope import KEY_HEADER, is_from_outbox
from ..patches.isolation import fresh_tracer
from ..patches.request import decode_afresh
from ..runtime import Runtime
from ..task import OnceTask
from ..worker.request import GuardedRequest
from .broker import CONTROL_QUEUE, Sent
from .clock import Clock
from .death import Death

NAME = "drain@onceproof"
MOST_ROUNDS = 500
MOST_TURNS = 10_000


class InlineWorker:
    def __init__(self, runtime: Runtime, sent: Sent) -> None:
        self.runtime = runtime
        # Called once a `Death` has left the task, to bring the process back.
        self.revive: Callable[[], None] = lambda: None
        self._app = runtime.app
        self._sent = sent
        self._clock = Clock(runtime.database)
        self._broker, self._relay = runtime.new_relay(NAME, lead=0.0)
        self._recovery = runtime.new_recovery()
        self._chores = runtime.chores(NAME)
        self._delayed: list[tuple[float, int, Any]] = []
        self._order = itertools.count()
        self._last_task = "the outbox"
        self._cursor = 0

    def drain(self, seconds: float | None = None) -> list[Operation]:
        deadline = None if seconds is None else self._now() + seconds
        releases, rounds, turns = self._relay.releases, 0, 0
        while rounds < MOST_ROUNDS:
            releases.has_let_through = False
            if not self._run_what_is_due() and not self._skip_ahead(deadline):
                return self._changed_operations()
            # A backlog under a rate takes a few rounds for each turn.
            if releases.has_let_through and (turns := turns + 1) < MOST_TURNS:
                rounds = 0
            rounds += 1
        raise AssertionError(
            f"drain() stopped after {MOST_ROUNDS} rounds, and {self._last_task} still had work. "
            "If that goes on for ever by design, run a stretch of it with drain(seconds=...)."
        )

    def close(self) -> None:
        self._broker.close()

    def _now(self) -> float:
        return time.monotonic() + self._clock.ahead

    def _run_what_is_due(self) -> bool:
        self.runtime.flush()
        has_more = [chore.run_once() is True for chore in self._chores]
        self._relay.releases.expect(0.0)
        while self._relay.run_once():
            pass
        due = []
        while self._delayed and self._delayed[0][0] <= self._now():
            due.append(heapq.heappop(self._delayed)[2])
            self._deliver(due[-1])
        arrived = len(self._sent)
        for _ in range(arrived):
            self._receive(*self._sent.popleft())
        return bool(due or arrived or any(has_more))

    def _skip_ahead(self, deadline: float | None) -> bool:
        """Moves the clock to the next thing that is due. False if there is none."""
        waits = [self._relay.seconds_until_due()]
        if self._delayed:
            waits.append(self._delayed[0][0] - self._now())
        if deadline is not None:
            left = deadline - self._now()
            if left <= 0:
                return False
            waits.append(left)
        ending = (wait for wait in waits if wait is not None and wait < NO_END / 2)
        wait = min(ending, default=None)
        if wait is not None:
            self._clock.advance(wait)
        return wait is not None

    def _receive(self, queue: str, message: Any) -> None:
        if queue == CONTROL_QUEUE:
            self._obey(message.payload)
        elif eta := message.headers.get("eta"):
            wait = maybe_make_aware(datetime.fromisoformat(eta)).timestamp() - time.time()
            heapq.heappush(self._delayed, (self._now() + wait, next(self._order), message))
        else:
            self._deliver(message)

    def _obey(self, command: dict[str, Any]) -> None:
        if command["method"] == "revoke":
            given = command["arguments"]["task_id"]
            task_ids = [given] if isinstance(given, str) else list(given)
            state.revoked.update(task_ids)
            self._recovery.revoke(task_ids)

    def _deliver(self, message: Any) -> None:
        task = self._task_for(message.headers)
        self._last_task = task.name
        kind = GuardedRequest if isinstance(task, OnceTask) else symbol_by_name(task.Request)
        # Decoded for each delivery, as the one before may have changed its arguments.
        decode_afresh(message)
        request = kind(message, app=self._app, task=task, hostname=NAME)
        try:
            with fresh_tracer(task), denied_join_result():
                outcome = request.execute()
        except Death:
            self.revive()
            self._recovery.after_death(request.token, "its process was made to crash")
            self._sent.append((NAME, message))
            return
        refusal = getattr(outcome, "exception", None)
        refusal = getattr(refusal, "exc", refusal)
        if isinstance(refusal, Reject) and refusal.requeue:
            self._sent.append((NAME, message))
            if isinstance(task, OnceTask):
                raise SetupError(f"The guard could not run {task.name}: {refusal.reason}")

    def _task_for(self, headers: dict[str, Any]) -> Any:
        name = headers["task"]
        if name not in self._app.tasks:
            self._app.loader.import_default_modules()
        if name not in self._app.tasks:
            raise SetupError(
                f"drain() met a message for {name!r}, which this app does not have. "
                "Import the module that defines it, or define a stand-in with that name."
            )
        task = self._app.tasks[name]
        if is_from_outbox(headers) and not isinstance(task, OnceTask):
            raise SetupError(
                f"{headers[KEY_HEADER]!r} was enqueued for {name}, which has no guard. "
                "Define it with @once.task."
            )
        return task

    def _changed_operations(self) -> list[Operation]:
        keys: dict[str, None] = {}
        runtime = self.runtime
        while events := runtime.events.list(self._cursor, runtime.settings.max_page, None):
            keys |= {event.key: None for event in events if event.type.startswith("operation.")}
            self._cursor = events[-1].cursor
        return [operation for key in keys if (operation := runtime.operations.get(key))]
