"""Records canvases whole, and what becomes of them: a chord's body, or word of its failure."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from celery import Signature, states, uuid
from celery.app.task import Context
from celery.exceptions import ChordError

from ...jobs.base.codec import REPLACED_PREFIX
from ...jobs.base.persistence import persistently
from ...jobs.base.redacted_errors import redacted_error
from ...jobs.base.text import describe
from ...jobs.errors import (
    InvalidCall,
    OnceproofError,
    OutboxUnavailable,
    Unavailable,
    WrongArguments,
)
from ...jobs.execution.context import current_operation
from ...jobs.execution.receipt import Continued
from ...jobs.joins import members
from ...jobs.joins.firing import Handler
from ...jobs.operations.replies import Replies
from ...models import callers, chords, joins, operations
from ...models.joins import Join
from ...models.postgres.connections import Interrupted
from ...models.postgres.statement import Executor
from ...models.states import State
from ..messages.serialisation import KombuCodec
from ..names import FAIL_TASK, RESULT_TASK
from ..patches.backend_hooks import check_reachable
from ..patches.canvas import bind
from ..patches.missing_results import stored_state
from ..patches.tasks import is_on_celerys_behalf
from ..sending import signatures
from ..sending.sender import Sender
from . import checks, errbacks, failures, trees
from .chords import Chord, Chords
from .places import Place, place_of
from .plan import Plan

logger = logging.getLogger("onceproof")

_CASUALTIES_AT_ONCE = 100
_LOOKS_FOR_THE_CAUSE = 20


class Canvases:
    def __init__(
        self,
        app: Any,
        codec: KombuCodec,
        sender: Sender,
        chords: Chords,
        replies: Replies,
        own_commit: Callable[[], AbstractContextManager[Executor]],
    ) -> None:
        self.app = app
        self.chords = chords
        self.own_commit = own_commit
        self.handler = Handler(self._call_body, self._member_failed)
        self._codec = codec
        self._sender = sender
        self._replies = replies

    def new_plan(self) -> Plan:
        return Plan(self._sender, self.chords.adopt)

    def checked(self, canvas: Any) -> Any:
        """A copy, since Celery leaves ids in what it sends, and the next send needs new ones."""
        self._codec.check_canvas(canvas)
        copy = trees.copied(canvas)
        checks.check_later_steps(self.app, copy)
        return copy

    # Sending

    def send(self, theirs: Any, canvas: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """In place of `theirs`, which is Celery's `apply_async`."""
        if self._sender.is_for_another_broker(options):
            return theirs(canvas, *args, **options)
        plan = self.new_plan()
        try:
            copy = self.checked(canvas)
            if len(args) > 1 and isinstance(args[1], Mapping) and "body" in args[1]:
                given = [args[0], {**args[1], "body": trees.copied(args[1]["body"])}, *args[2:]]
            else:
                given = list(args)
            with plan.expanding(self.app.backend):
                result = theirs(copy, *given, **options)
            plan.prepare_backend()
            self._commit_alone(plan)
        except OnceproofError as error:
            if not is_on_celerys_behalf(is_in_a_signature=True):
                raise
            # Raising would fail the plain task before it.
            logger.warning("A canvas is sent piece by piece: %s", describe(error))
            return theirs(canvas, *args, **options)
        plan.announce()
        with suppress(Exception):  # the result backend is away, and the canvas is safe
            if plan.subscriptions:
                check_reachable(self.app.backend)
            for subscribe in plan.subscriptions:
                subscribe()
        return result

    def publish(self, executor: Executor, signature: Any) -> None:
        if not (isinstance(signature, Signature) and signature.get("subtask_type")):
            signatures.single(signature)
        copy, plan = self.checked(signature), self.new_plan()
        try:
            with plan.expanding(self.app.backend):
                self.bound(copy).apply_async()
        except TypeError as error:
            raise WrongArguments(f"Nothing was published: {error}") from None
        plan.prepare_backend()
        plan.commit(executor)
        plan.tell_tracers()

    def bound(self, canvas: Any) -> Any:
        """As a signature whose every part is sent by this app, whichever is the current one."""
        signature = self.app.signature(trees.copied(canvas))
        for part in trees.walk(signature):
            if isinstance(part, Signature):
                bind(part, self.app)
        return signature

    def add(self, plan: Plan, canvas: Any, result: Any, **options: Any) -> None:
        """Plans a follower. One that cannot be sent fails by itself, as if it had been run."""
        route = options.pop("failing_in", None)
        try:
            checks.check_result(canvas, result)
            with plan.expanding(self.app.backend):
                self.bound(canvas).apply_async((result,), **options)
        except Unavailable:
            raise
        except Exception as error:
            self.add_unsent(plan, canvas, options.get("chain"), error, route)

    def add_unsent(
        self, plan: Plan, canvas: Any, chain: Any, error: Exception, route: Any = None
    ) -> None:
        """Fails a follower, and the rest of its chain."""
        logger.error("%s cannot be sent: %s", canvas["task"], describe(error))
        options = trees.options_of(canvas)
        whole = {**canvas, "options": {**options, "chain": chain or options.get("chain")}}
        self._add_failure(plan, whole, error, None, route or errbacks.here(self.app))

    def add_errbacks(self, plan: Plan, given: Any, failure: Sequence[Any], key: str | None) -> None:
        for errback in trees.listed(given):
            try:
                with plan.expanding(self.app.backend):
                    errbacks.send(self.app, self.bound(errback), failure, key)
            except Unavailable:
                raise
            except Exception as error:
                logger.error("An errback of %s cannot be sent: %s", failure[0].id, describe(error))

    def _commit_alone(self, plan: Plan) -> None:
        is_in_doubt = False
        try:
            with self.own_commit() as database:
                try:
                    plan.commit(database)
                except Interrupted:
                    is_in_doubt = True
                    plan.commit(database)
        except Unavailable as error:
            fate = "was sent whole, or not at all" if is_in_doubt else "was not sent"
            raise OutboxUnavailable(f"The canvas {fate}. {error}") from None

    # Chords

    def new_place(self, join_id: str) -> Place:
        with self.own_commit() as database:
            number = chords.grow(database, join_id)
        if number is None:
            raise InvalidCall("Nothing can be added to this chord: it has ended.")
        return Place(join_id, number)

    def part_returned(self, place: Place, task_id: str, state: str, result: Any) -> None:
        """For a member that Postgres does not follow by itself, such as a plain task."""

        def record() -> None:
            with self.own_commit() as database, database.atomic() as transaction:
                if state == states.SUCCESS:
                    self.stand_in(transaction, place, task_id, result)
                else:
                    self.fail_chord(transaction, place.join_id, task_id, result)

        persistently(record, task_id)

    def stand_in(self, transaction: Executor, place: Place, task_id: str, value: Any) -> None:
        """Fills the place with an operation whose receipt is this value."""
        key, payload = f"{place.join_id}:{place.number}", joins.payload_of(transaction, place[0])
        if payload is None or operations.read(transaction, key):
            return
        plan, route = self.new_plan(), self.chords.read(payload).route
        try:
            with plan.expanding(self.app.backend):
                self.app.tasks[RESULT_TASK].apply_async((value,), task_id=key, **route)
        except (TypeError, ValueError) as error:
            self.fail_chord(transaction, place.join_id, task_id, error)
            return
        plan.commit(transaction)
        members.replace(transaction, *place, key)

    def fail_chord(
        self, transaction: Executor, join_id: str, task_id: str, error: Any, called: Any = ()
    ) -> None:
        """For a failure that leaves its place empty. The chord can still end, after a retry."""
        if payload := chords.lock_unfailed(transaction, join_id):
            self._fail_body(transaction, self.chords.read(payload), error, task_id, called)
            joins.mark_failed(transaction, join_id)

    def _call_body(self, transaction: Executor, join: Join, payload: str | None) -> str | None:
        assert payload is not None
        chord, plan = self.chords.read(payload), self.new_plan()
        # Only a duplicate keeps such a place: the first call hands its own to its replacement.
        key = chords.member_with(transaction, join.id, REPLACED_PREFIX)
        if key and (record := operations.read(transaction, key)):
            if not join.failed_at:
                error = self._replies.error_for(record)
                self._add_failure(plan, chord.body, _chord_error(key, error), None, chord.route)
                plan.commit(transaction)
            return None
        is_wanted = not all(task.get("immutable") for task in trees.tasks_in(chord.body))
        try:
            results = self.chords.results(transaction, join.id, chord) if is_wanted else []
        except ValueError as error:
            self._add_failure(plan, chord.body, error, None, chord.route)
        else:
            self.add(plan, chord.body, results, failing_in=chord.route, **chord.origin)
        plan.prepare_backend()
        plan.commit(transaction)
        plan.tell_tracers()
        return next((send.key for send in plan.sends), None)

    def _member_failed(self, transaction: Executor, join: Join, payload: str | None) -> None:
        assert payload is not None
        key = chords.culprit(transaction, join.id)
        record = operations.read(transaction, key) if key else None
        if record is None or record.state is State.SUCCEEDED:
            raise Unavailable("Its failed member has just been started again.")
        error = self._replies.error_for(record)
        self._fail_body(transaction, self.chords.read(payload), error, record.task_id)

    def _fail_body(
        self, transaction: Executor, chord: Chord, error: Any, culprit: str, called: Any = ()
    ) -> None:
        if not chord.outlasts_failures:
            plan = self.new_plan()
            self._add_failure(plan, chord.body, error, culprit, chord.route, called)
            plan.commit(transaction)

    # Tasks that will not run

    def _add_failure(
        self,
        plan: Plan,
        canvas: Any,
        error: Any,
        culprit: str | None,
        route: dict[str, Any],
        called: Any = (),
    ) -> None:
        """An operation reports it, so that it is reported even if the result backend is away."""
        found = failures.sparing(called, failures.casualties(canvas))
        data = failures.error_as_data(self.app, redacted_error(error))
        with plan.expanding(self.app.backend):
            for start in range(0, len(found), _CASUALTIES_AT_ONCE):
                some = found[start : start + _CASUALTIES_AT_ONCE]
                self.app.tasks[FAIL_TASK].apply_async(
                    (some, data, culprit), add_to_parent=False, **route
                )

    def report(self, casualties: list[Any], error: Any, culprit: str | None) -> Continued:
        """Stores their failure now, and records their errbacks with its own receipt."""
        backend, plan = self.app.backend, self.new_plan()
        cause = (culprit and self.stored_error(culprit)) or failures.error_from(self.app, error)
        places = []
        for each in casualties:
            request = Context(each, id=each["id"] or uuid(), delivery_info={}, headers={})
            is_as_it_was = culprit is None or each.get("is_in_group")
            told = cause if is_as_it_was else _chord_error(culprit, cause)
            backend.store_result(request.id, told, states.FAILURE, describe(told), request=request)
            if place := place_of(request.chord):
                places.append((place.join_id, request.id, told, each["called"]))
            elif request.chord:
                backend.on_chord_part_return(request, states.FAILURE, told)
            self.add_errbacks(plan, request.errbacks, (request, told, None), None)
        plan.prepare_backend()

        key = current_operation().key
        ids = [each["id"] for each in casualties if each["id"] and trees.guarded(self.app, each)]

        def commit(transaction: Executor) -> None:
            plan.commit(transaction)
            callers.add_casualties(transaction, key, ids)
            for failed in places:
                self.fail_chord(transaction, *failed)

        return Continued(commit, self._codec.dump_result(self._why(error, culprit)))

    def _why(self, error: Any, culprit: str | None) -> str:
        """The report's receipt, which `get()` tells if the result backend loses their failure."""
        cause = describe(failures.error_from(self.app, error))
        if culprit is None:
            return cause
        with self.own_commit() as database:
            known = callers.with_outcome(database, [culprit], 0.0)
        return f"{known[0].key if known else culprit!r} raised {cause}"

    def stored_error(self, task_id: str) -> Any:
        """Postgres has only its text. The member's worker is about to store the error itself."""
        backend = self.app.backend
        for _ in range(_LOOKS_FOR_THE_CAUSE):
            if (state := stored_state(backend, task_id)) is None:
                break
            if state in states.READY_STATES:
                stored = backend.get_task_meta(task_id, cache=False)["result"]
                return stored if isinstance(stored, Exception) else None
            time.sleep(0.05)
        return None


def _chord_error(culprit: str | None, cause: BaseException) -> ChordError:
    error = ChordError(f"Dependency {culprit} raised {cause!r}")
    error.__cause__ = cause
    return error
