"""What follows one answer. It is taken off the request, so that Celery sends none of it itself."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from celery import group, states
from celery.app.task import Context
from celery.backends.redis import RedisBackend

from ...jobs.base.persistence import persistently
from ...jobs.errors import InvalidCall, KeyConflict
from ...jobs.execution.delivery import Answer, Delivery, Verb
from ...jobs.joins import members
from ...jobs.operations.replies import is_handed_on
from ...jobs.outbox.sent_calls import AGAIN
from ...models import callers, outbox_writes
from ...models.postgres.statement import Executor
from ...models.states import State
from ..patches.missing_results import stored_state
from . import checks, trees
from .canvases import Canvases
from .chord_endings import ChordEndings
from .places import place_of, places_in
from .plan import Plan

logger = logging.getLogger("onceproof")

# No later answer can follow a success.
_LAST_REVISION = 2**31 - 1


def id_in_canvas(delivery: Delivery, answer: Answer) -> str:
    """The id that its sender gave it. In a second canvas, its message has another."""
    first, _, made_of = delivery.task_id.rpartition(AGAIN)
    is_again = first and delivery.is_recorded and re.fullmatch("[0-9a-f]{16}", made_of)
    is_its_own = answer.record and answer.record.task_id != first
    return first if is_again and not is_its_own else delivery.task_id


class Followers:
    def __init__(
        self,
        canvases: Canvases,
        chord_endings: ChordEndings,
        request: Any,
        delivery: Delivery,
        answer: Answer,
        ttl: float,
    ) -> None:
        self._ttl = ttl
        self._canvases = canvases
        self._chord_endings = chord_endings
        self._request = request
        self._answer = answer
        record = answer.record
        self._key = record.key if record else delivery.key
        self._row: dict[str, Any] = {"key": self._key, "task_id": delivery.task_id}
        self._id = id_in_canvas(delivery, answer)
        self._is_unknown = record is not None and record.state is State.OUTCOME_UNKNOWN
        has_succeeded = answer.verb is Verb.RETURN
        self._revision = _LAST_REVISION if has_succeeded else record.revision if record else 1
        self._callbacks = self._readable(request.callbacks)
        self._errbacks = self._readable(request.errbacks)
        self._chain, self._chord = self._readable(request.chain) or None, request.chord
        self._is_chain_broken = len(self._chain or ()) < len(list(trees.listed(request.chain)))
        self._place = place_of(request.chord)
        request.callbacks = request.errbacks = request.chain = request.chord = None
        # Another copy is counting it in Celery's chord, and will clear the message.
        self._gives_way = False
        self._is_unfinished = False
        self._is_counting = False

    def of_success(self, backend: Any, value: Any) -> None:
        """Before the result is stored, which lists them as its children."""
        self._is_unfinished = True
        request, plan = self._request, self._canvases.new_plan()
        inherits = self._canvases.app.conf.task_inherit_parent_priority
        origin = {
            "parent_id": self._id,
            "root_id": request.root_id or self._id,
            "priority": (request.delivery_info or {}).get("priority") if inherits else None,
        }
        for callback in self._grouped(value):
            self._canvases.add(plan, callback, value, **origin)
        if self._chain and self._is_chain_broken:
            error = InvalidCall(f"A step of the chain after {self._id} is not a signature.")
            self._canvases.add_unsent(plan, self._chain[-1], self._chain[:-1], error)
        elif self._chain:
            self._canvases.add(plan, self._chain[-1], value, chain=self._chain[:-1], **origin)
        self._commit(plan, partial(self._take_place, value))
        if self._chord and not self._place and self._may_count(backend):
            request.chord = self._chord
        self._is_unfinished = False

    @contextmanager
    def failing(self, backend: Any, error: BaseException, traceback: str | None) -> Iterator[None]:
        """Around the storing of the failure, which an errback may look for."""
        self._is_unfinished = True
        self._before_failure(backend)
        yield
        self._after_failure(error, traceback)
        self._is_unfinished = False

    def finish(self) -> bool:
        """False if the message is still owed something, and must stay in the outbox."""
        if self._is_unfinished or self._gives_way:
            return False
        if self._is_counting and self._answer.verb is not Verb.RETURN:
            # The message is kept, since a person may run its operation again.
            self._write(partial(outbox_writes.end_counting, **self._row))
        return True

    def _readable(self, given: Any) -> list[Any]:
        """The others would raise at each delivery, so the message would come back for ever."""
        parts = list(trees.listed(given))
        found = list(filter(trees.is_readable, parts))
        if len(found) < len(parts):
            logger.error("A follower of %r is not a signature, and cannot be sent.", self._key)
        return found

    def _before_failure(self, backend: Any) -> None:
        """Celery stores the failure for the rest of the chain too, and counts it in its chords."""
        rest = trees.copied(self._chain)
        parts = [part["options"] for part in trees.walk(rest)]
        chords = [self._chord, *(options.get("chord") for options in parts)]
        is_celerys = any(chord and not place_of(chord) for chord in chords)
        # An unknown outcome may yet be settled, and a member's first word is final there.
        counts = is_celerys and not self._is_unknown and self._may_count(backend)
        for options in parts:
            if not counts or place_of(options.get("chord")):
                options.pop("chord", None)
        self._request.chain = rest
        self._request.chord = self._chord if counts and not self._place else None

    def _after_failure(self, error: BaseException, traceback: str | None) -> None:
        plan = self._canvases.new_plan()
        if self._answer.verb is not Verb.REVOKE:  # as in Celery
            key = self._key if self._answer.record else None
            failure = Context(vars(self._request), id=self._id), error, traceback
            self._canvases.add_errbacks(plan, self._errbacks, failure, key)
        self._commit(plan, partial(self._fail_chords, error))

    def _grouped(self, value: Any) -> list[Any]:
        """Celery sends several links as a group. One that cannot be sent must not stop the rest."""
        callbacks = list(trees.listed(self._callbacks))
        groups = [each for each in callbacks if trees.kind_of(each) == "group"]
        others = [each for each in callbacks if trees.kind_of(each) != "group"]
        if len(callbacks) < 2 or not others:
            return callbacks
        together = group([self._canvases.bound(each) for each in others], app=self._canvases.app)
        try:
            checks.check_result(together, value)
            with self._canvases.new_plan().expanding(self._canvases.app.backend):
                self._canvases.bound(together).apply_async((value,), add_to_parent=False)
        except Exception:
            return callbacks
        return [*groups, together]

    def _take_place(self, value: Any, transaction: Executor) -> None:
        """Its sender may have been unable to: a plain task's worker, or the first release's."""
        if self._place is None:
            return
        record = self._answer.record
        if self._answer.verb is Verb.RETURN and not (record and is_handed_on(record)):
            members.add(transaction, self._place.join_id, [(self._key, self._place.number)])
        else:  # it is a replacement's result, or its class has turned the error into one
            self._chord_endings.stand_in(transaction, self._place, self._request.id, value)

    def _fail_chords(self, error: BaseException, transaction: Executor) -> None:
        place = self._place
        conflicts = self._answer.record is None and isinstance(self._answer.error, KeyConflict)
        if self._answer.record or conflicts:  # for `get()`, should the backend lose their failure
            app = self._canvases.app
            rest = (task for task in trees.tasks_in(self._chain) if trees.leaves_outcome(app, task))
            ids = [id_ for task in rest if (id_ := trees.options_of(task).get("task_id"))]
            callers.add_casualties(transaction, self._key, ids, conflicts=conflicts)
        if place and self._answer.record:
            members.add(transaction, place.join_id, [(self._key, place.number)])
        if not self._is_unknown:
            places = [*filter(None, [place]), *places_in(self._chain)]
            for join_id in sorted({each.join_id for each in places}):
                self._chord_endings.fail(transaction, join_id, self._id, error)

    def _commit(self, plan: Plan, also: Any) -> None:
        """Of all the copies of this message, only the one that marks its row goes on."""
        if not (plan.sends or plan.joins or self._place or self._chain):
            return
        is_marked = self._answer.in_outbox
        row = {**self._row, "revision": self._revision}
        if plan.backend_calls:
            if is_marked and not self._write(partial(outbox_writes.is_unfollowed, **row)):
                return
            plan.prepare_backend()

        def commit(database: Executor) -> bool:
            with database.atomic() as transaction:
                if is_marked and not outbox_writes.mark_followed(transaction, **row):
                    return False
                plan.commit(transaction)
                also(transaction)
            return True

        if self._write(commit):
            plan.announce()

    def _may_count(self, backend: Any) -> bool:
        """In a chord of Celery's, most of whose backends would count a copy as another member."""
        if not self._answer.in_outbox:
            return True
        turn = self._write(partial(outbox_writes.begin_counting, patience=self._ttl, **self._row))
        self._gives_way = turn is outbox_writes.Turn.ANOTHERS
        if turn is outbox_writes.Turn.AGAIN:
            # The first may have died before it could. Redis counts an id once, and the others
            # count right after they have stored the result.
            said = states.SUCCESS if self._answer.verb is Verb.RETURN else states.FAILURE
            self._is_counting = (
                isinstance(backend, RedisBackend) or stored_state(backend, self._request.id) != said
            )
        else:
            self._is_counting = turn is outbox_writes.Turn.FIRST
        return self._is_counting

    def _write(self, write: Any) -> Any:
        def once() -> Any:
            with self._canvases.own_commit() as database:
                return write(database)

        return persistently(once, self._key)
