"""A pack in the worker's main process. The pool takes it for one request.

Its members are requests of their own, and each is told what the pool would have told it.
"""

import itertools
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any

from celery.exceptions import TaskRevokedError
from celery.worker import state

from ...jobs.liveness.leases import new_token
from ...jobs.liveness.recovery import LeftReceipt
from ...jobs.outbox.paces import NEVER_PACK
from ...models.outbox import Held
from ...models.payload import Payload
from ..messages import tickets
from ..messages.envelope import KEY_HEADER
from ..messages.packs import members_of
from ..task import definition_of
from ..worker.pool_watch import PoolWatch
from ..worker.request import GuardedRequest
from .journal import Journal, Outcome
from .opening import Opener, readable
from .running import Budget, Call, Ending, run_members

logger = logging.getLogger("onceproof")

_BUDGET = 0.4
_SHARE_OF_A_LIMIT = 0.1  # by which a member may outlast its time limit
_serials = itertools.count(1)


class PackRequest:
    def __init__(
        self,
        message: Any,
        ack: Callable[..., None],
        opener: Opener,
        watch: PoolWatch,
        on_turn: Callable[[], None],
    ) -> None:
        self.message = message
        self.acknowledged = False
        self.task_name, self._unopened = members_of(message.payload)
        self.waits_since: float | None = time.monotonic()  # for a pool process to take it
        self.is_closed = False
        self.has_ended = False
        self._ack = ack
        self._on_turn = on_turn
        self._opener = opener
        self._watch = watch
        self._token = new_token()
        self._lock = threading.RLock()
        self._unbegun: deque[GuardedRequest] = deque()
        self._running: GuardedRequest | None = None
        self._running_since = 0.0
        self._overruns = 1
        self._durations: list[float] = []
        self._left: dict[str, LeftReceipt] = {}  # that its process may have yet to write
        # Of its present turn in the pool:
        self._keys: list[str] = []
        self._begun = 0
        self._pid: Any = None
        self._limits: tuple[Any, Any] = None, None
        self._journal: Journal | None = None
        self._free_journal: Callable[[], object] = lambda: None

    def held(self) -> list[Held]:
        """Until it is opened. Then each member holds its own."""
        at = tickets.taken_at(self.message.headers)
        return [Held(key, message.task_id, at) for key, message in self._unopened.copy().items()]

    def has_member(self, task_ids: set[str]) -> bool:
        with self._lock:
            return any(it.id in task_ids for it in (*self._unbegun, self._running) if it)

    def seconds_held_up(self) -> float:
        """For how long one member has kept others waiting."""
        with self._lock:
            self._catch_up()
            return (
                time.monotonic() - self._running_since if self._running and self._unbegun else 0.0
            )

    def write_receipts_left(self, if_held_up_for: float) -> None:
        with self._lock:
            self._catch_up()
            if not self._left or time.monotonic() - self._running_since < if_held_up_for:
                return
            left, self._left = self._left, {}
        self._watch.report_receipts_left(self._token, left)

    def hand_back(self, dying: Any = None) -> None:
        """No further member begins. The rest go back to the outbox."""
        with self._lock:
            self.is_closed = True
            if self._journal:
                self._journal.close()
            self._catch_up()
            rest, self._unbegun = self._unbegun, deque()
            messages = [*self.held(), *(held for member in rest for held in member.held())]
            self._unopened = {}
            # Some of those may have been handed back before, when their process still lived.
            unbegun = self._keys[self._begun :] if dying else [it.key for it in messages]
            durations, self._durations = self._durations, []
            self.has_ended = self.has_ended or self.waits_since is not None
        self.write_receipts_left(if_held_up_for=0.0)
        if durations:
            self._watch.paces.note(self.task_name, fmean(durations), len(durations))
        for member in rest:
            state.task_ready(member)
        if messages or unbegun:
            then = partial(self._let_go, rest)
            self._watch.report_unbegun(
                unbegun, messages, _to_pack_again(rest), self._token, dying, then
            )
        elif self.has_ended:
            self._let_go(())

    def stop(self) -> None:
        """If the pool does not have it, its members go back with the worker's other messages."""
        with self._lock:
            if self.waits_since is not None and self._journal is None:
                self.is_closed = self.has_ended = True
                while self._unbegun:
                    state.task_ready(self._unbegun.pop())
                return
        self.hand_back()

    def execute_using_pool(self, pool: Any, **_: Any) -> None:
        with self._lock:
            if not self._unbegun or self._is_rate_limited() or not self._take_journal():
                self.hand_back()
                raise TaskRevokedError(self.message.headers["id"])  # gives back its place
            self._begun, self._pid = 0, None
            self._keys = [str(member.request_dict[KEY_HEADER]) for member in self._unbegun]
            first, calls = self._unbegun[0], list(map(_call, self._unbegun))
        hard, soft = self._limits = _limits_of(first, pool)
        seconds = min([_BUDGET, *(_SHARE_OF_A_LIMIT * limit for limit in (hard, soft) if limit)])
        budget = Budget(seconds, self._overruns, is_strict=bool(hard or soft))
        pool.apply_async(
            run_members,
            args=(calls, self._token, budget, self._journal or self),
            accept_callback=self._on_accepted,
            timeout_callback=self._on_timeout,
            callback=self._on_end,
            error_callback=self._on_failure,
            soft_timeout=soft and soft + seconds,
            timeout=hard and hard + seconds,
            correlation_id=self.message.headers["id"],
        )

    # A pool without processes reports here, in place of a journal.

    def begin(self, place: int) -> bool:
        with self._lock:
            is_stopping = state.should_stop is not None and state.should_stop is not False
            if self.is_closed or is_stopping:
                return False
            self._begin(time.monotonic())
            return True

    def note_unentered(self, place: int | None) -> None:
        """What is killed here unwinds, and gives its claim back by itself."""

    def end(self, outcome: Outcome, unwritten: Payload | None) -> bool:
        with self._lock:
            self._end(outcome, unwritten)
        return True

    def open(self) -> bool:
        """False if it must be handed back."""
        app = self._opener.app
        if self._is_rate_limited():
            return False
        if messages := readable(app, self.message, self._unopened, self._token):
            self._unbegun.extend(self._opener.open(app.tasks[self.task_name], messages))
            self._unopened = {}
        return bool(self._unbegun)

    def _is_rate_limited(self) -> bool:
        """Celery's `rate_limit` counts messages, and a command may set one at any time."""
        if is_limited := bool(self._opener.task_buckets.get(self.task_name)):
            self._watch.paces.note(self.task_name, NEVER_PACK, len(self._unopened or self._unbegun))
        return is_limited

    def _take_journal(self) -> bool:
        if self._watch.pool_has_processes:
            try:
                self._journal = Journal(next(_serials))
            except IndexError:
                return False
            # Unless its process says that it has finished, it may write until it is seen dead.
            self._free_journal = weakref.finalize(self, Journal.free, self._journal.page)
        return True

    def _catch_up(self) -> None:
        if self._journal is None or self._pid is None:
            return
        begun, since = self._journal.progress()
        for began_at, outcome, unwritten in self._journal.read():
            if self._running is None:
                self._begin(began_at)
            self._end(outcome, unwritten)
        if begun > self._begun and self._running is None:
            self._begin(since)

    def _begin(self, at: float) -> None:
        self._begun += 1
        if self._unbegun:  # else it was handed back as it began, and its copy will find it done
            self._running, self._running_since = self._unbegun.popleft(), at
            self._running.on_accepted(self._pid, at)

    def _end(self, outcome: Outcome, unwritten: Payload | None = None) -> None:
        member, self._running = self._running, None
        if member is not None:
            if unwritten:
                self._left[self._keys[self._begun - 1]] = LeftReceipt(member.id, unwritten)
            if not outcome[0]:
                self._durations.append(outcome[2])
            try:
                member.on_success(outcome)
            except Exception:  # a class of the app's own; the other members must still be told
                logger.exception("A request's callback failed for %s.", member.humaninfo())

    def _on_accepted(self, pid: Any, _at: float) -> None:
        self._pid, self.waits_since = pid, None
        self._on_turn()
        if self._watch.may_acknowledge_early:
            self._acknowledge()

    def _on_end(self, ending: object) -> None:
        if not isinstance(ending, Ending):  # such as a greenlet that was killed
            self._cut_off(lambda member: member.cut_off("it was stopped"))
            return
        with self._lock:
            self._catch_up()
            self._journal, self._left = None, {}
            self._free_journal()
            if ending.unreported:
                self._end(ending.unreported)
            elif ending.begun < self._begun:
                self._cut_off(lambda member: member.cut_off("its process did not finish it"))
                return
            self._overruns = ending.overruns
            goes_on = bool(self._unbegun) and self._overruns >= 0 and not self.is_closed
            self.waits_since, self.has_ended = (
                (time.monotonic(), False) if goes_on else (None, True)
            )
        if goes_on:
            self._watch.holdings.consumer.on_task_request(self)
        else:
            self.hand_back()

    def _on_timeout(self, soft: bool, timeout: float) -> None:
        limit = self._limits[soft]
        if not soft:
            self._cut_off(lambda member: member.on_timeout(soft, limit))
            return
        with self._lock:
            self._catch_up()
            if self._running:
                self._running.on_timeout(soft, limit)

    def _on_failure(self, exc_info: Any, **_: Any) -> None:
        self._cut_off(lambda member: member.on_failure(exc_info))

    def _cut_off(self, tell: Callable[[Any], None]) -> None:
        with self._lock:
            self.has_ended = True
            self.hand_back(dying=self._pid)
            member, self._running = self._running, None
            journal, self._journal = self._journal, None
        if member is not None:
            if journal is not None:
                member.is_unentered = partial(self._is_unentered, journal, self._begun - 1)
            self._watch.paces.note(self.task_name, time.monotonic() - self._running_since)
            tell(member)

    def _is_unentered(self, journal: Journal, place: int) -> bool:
        """A method, so that the journal's page stays this pack's while it may be asked."""
        return journal.unentered() == place

    def _let_go(self, members: Iterable[GuardedRequest]) -> None:
        for each in (*members, self):
            self._watch.holdings.drop(each)
        self._acknowledge()

    def _acknowledge(self) -> None:
        with self._lock:
            was_acknowledged, self.acknowledged = self.acknowledged, True
        if not was_acknowledged:
            self._ack(logger, self._opener.connection_errors)


def _to_pack_again(rest: deque[GuardedRequest]) -> list[str]:
    """Those that run in a row gain nothing by travelling alone.

    The first of them does, so that a busy worker is not sent the same pack again and again.
    """
    if not (rest and definition_of(rest[0].task).runs_in_a_row):
        return []
    return [str(member.request_dict[KEY_HEADER]) for member in rest][1:]


def _call(member: GuardedRequest) -> Call:
    member.revoked()  # it notes that for the guard
    content = member.body, member.content_type, member.content_encoding
    return Call(member.type, member.id, member.request_dict, *content)


def _limits_of(member: GuardedRequest, pool: Any) -> tuple[float | None, float | None]:
    """The hard and the soft: of its call, or its task, or the worker's command line."""
    (hard, soft), task = member.time_limits, member.task
    return (
        hard or task.time_limit or pool.options.get("timeout"),
        soft or task.soft_time_limit or pool.options.get("soft_timeout"),
    )
