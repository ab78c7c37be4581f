"""The packs that one worker has. It takes them in, and hands back what would wait too long."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kombu.exceptions import DecodeError

from ...jobs.base.loops import Loop
from ...jobs.errors import Unavailable
from ...jobs.outbox.broker import Broker
from ...jobs.outbox.paces import NEVER_PACK
from ..messages.packs import QUEUE_HEADER
from ..task import OnceTask
from ..worker.consumer import adapt_channel
from ..worker.pool_watch import PoolWatch
from . import journal
from .opening import Opener
from .request import PackRequest

_LOOK_EVERY = 0.1
# Seconds after which members go back: if the queue is empty, so that others may be idle; and in
# any case. From a queue that is not, they would only go to its end.
_BEHIND_A_MEMBER = 0.25, 5.0
_BEFORE_THE_POOL = 1.0, 60.0


def strategy(_task: Any, _app: Any, consumer: Any, **_: Any) -> Callable[..., None]:
    """Celery calls this for each connection, and what it returns for each pack."""
    return partial(consumer.controller.onceproof.packs.receive, Opener(consumer))


class Packs:
    def __init__(self, worker: Any, pool_watch: PoolWatch, broker: Broker) -> None:
        self.loop = Loop("packs", self._look, 1.0, broker.close)
        self._watch = pool_watch
        self._broker = broker
        self._packs: set[PackRequest] = set()
        self._last_turn = 0.0
        self._can_run = _can_run_packs(worker, pool_watch.pool_has_processes)
        if pool_watch.pool_has_processes:
            journal.share_with_forks()
        pool_watch.before_revoke = self._before_revoke

    def receive(self, opener: Opener, message: Any, _body: Any, ack: Any, *_: Any) -> None:
        adapt_channel(message)
        self._watch.holdings.note_arrival(message.headers)
        try:
            pack = PackRequest(message, ack, opener, self._watch, self._note_turn)
        except (TypeError, ValueError) as error:
            raise DecodeError(f"it is not a pack ({error})") from None
        self._watch.holdings.take(pack)
        name = pack.task_name
        is_guarded = isinstance(opener.app.tasks.get(name), OnceTask)
        if not (can_run := self._can_run and is_guarded):
            self._watch.paces.note(name, NEVER_PACK, len(pack.held()))
        if not (can_run and pack.open()):
            pack.hand_back()
            return
        self._packs.add(pack)
        if len(self._packs) == 1:  # counted afterwards, as the loop may just have dropped the last
            self.loop.wake()
        opener.consumer.on_task_request(pack)

    def stop(self) -> None:
        for pack in self._packs.copy():
            pack.stop()

    def _note_turn(self) -> None:
        """While packs get their turns, those that wait are not held up."""
        self._last_turn = time.monotonic()

    def _before_revoke(self, task_ids: list[str]) -> None:
        """Celery then knows whether one of them is running, and ends no other in its place."""
        revoked = set(task_ids)
        for pack in self._packs.copy():
            if pack.has_member(revoked):
                pack.hand_back()

    def _look(self) -> float:
        self._packs -= {pack for pack in self._packs.copy() if pack.has_ended}
        packs, now = self._packs.copy(), time.monotonic()
        waiting = {pack: since for pack in packs if (since := pack.waits_since) is not None}
        for pack in packs:
            if pack in waiting:
                (soon, latest), waited = _BEFORE_THE_POOL, now - waiting[pack]
                held_up = min(waited, now - self._last_turn)
            else:
                pack.write_receipts_left(if_held_up_for=_LOOK_EVERY)
                soon, latest = _BEHIND_A_MEMBER
                waited = held_up = pack.seconds_held_up()
            if waited > latest:
                pack.hand_back()
            elif held_up > soon and not pack.is_closed and self._is_queue_empty(pack):
                # All together, so that they keep their order.
                for each in {pack, *waiting}:
                    each.hand_back()
        return _LOOK_EVERY if packs else 60.0

    def _is_queue_empty(self, pack: PackRequest) -> bool:
        queue = pack.message.headers.get(QUEUE_HEADER)
        with suppress(Unavailable):
            return queue is None or self._broker.depth(queue) == 0
        return False


def _can_run_packs(worker: Any, has_processes: bool) -> bool:
    """Not where a setting counts the pool's requests, or where no journal could be shared."""
    if not worker.pool_cls.__module__.startswith("celery.concurrency."):
        return False
    if getattr(worker.app.conf, "worker_disable_prefetch", False):
        return False
    is_forked = getattr(worker, "pool_start_method", "fork") == "fork"
    return not has_processes or (
        is_forked and worker.use_eventloop and not worker.max_tasks_per_child
    )
