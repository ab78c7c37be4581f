"""How a chord that Postgres counts comes to its end: its body, or word of its failure."""

from typing import Any

from celery import states

from ...jobs.base.codec import REPLACED_PREFIX
from ...jobs.base.persistence import persistently
from ...jobs.errors import InvalidCall, Unavailable
from ...jobs.joins import members
from ...jobs.joins.firing import Handler
from ...jobs.operations.replies import Replies
from ...models import chords, joins, operations
from ...models.joins import Join
from ...models.postgres.statement import Executor
from ...models.states import State
from ..names import RESULT_TASK
from . import casualties, trees
from .canvases import Canvases
from .chords import Chord, Chords
from .places import Place


class ChordEndings:
    def __init__(self, canvases: Canvases, stored: Chords, replies: Replies) -> None:
        self.handler = Handler(self._call_body, self._member_failed, _has_all_results)
        self._app = canvases.app
        self._canvases = canvases
        self._chords = stored
        self._replies = replies

    def new_place(self, join_id: str) -> Place:
        with self._canvases.own_commit() as database:
            number = chords.grow(database, join_id)
        if number is None:
            raise InvalidCall("Nothing can be added to this chord: it has ended.")
        return Place(join_id, number)

    def part_returned(self, place: Place, task_id: str, state: str, result: Any) -> None:
        """For a member that Postgres does not follow by itself, such as a plain task."""

        def record() -> None:
            with self._canvases.own_commit() as database, database.atomic() as transaction:
                if state == states.SUCCESS:
                    self.stand_in(transaction, place, task_id, result)
                else:
                    self.fail(transaction, place.join_id, task_id, result)

        persistently(record, task_id)

    def stand_in(self, transaction: Executor, place: Place, task_id: str, value: Any) -> None:
        """Fills the place with an operation whose receipt is this value."""
        key, payload = f"{place.join_id}:{place.number}", joins.payload_of(transaction, place[0])
        if payload is None or operations.read(transaction, key):
            return
        plan, route = self._canvases.new_plan(), self._chords.read(payload).route
        try:
            with plan.expanding(self._app.backend):
                self._app.tasks[RESULT_TASK].apply_async((value,), task_id=key, **route)
        except (TypeError, ValueError) as error:
            self.fail(transaction, place.join_id, task_id, error)
            return
        plan.commit(transaction)
        members.replace(transaction, *place, key)

    def fail(
        self, transaction: Executor, join_id: str, task_id: str, error: Any, called: Any = ()
    ) -> None:
        """For a failure that leaves its place empty. The chord can still end, after a retry."""
        if payload := chords.lock_unfailed(transaction, join_id):
            self._fail_body(transaction, self._chords.read(payload), error, task_id, called)
            joins.mark_failed(transaction, join_id)

    def _call_body(self, transaction: Executor, join: Join, payload: str | None) -> str | None:
        assert payload is not None
        chord, plan = self._chords.read(payload), self._canvases.new_plan()
        is_wanted = not all(task.get("immutable") for task in trees.tasks_in(chord.body))
        try:
            results = self._chords.results(transaction, join.id, chord) if is_wanted else []
        except ValueError as error:
            casualties.add(self._app, plan, chord.body, error, None, chord.route)
        else:
            self._canvases.add(plan, chord.body, results, failing_in=chord.route, **chord.origin)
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
        self._fail_body(transaction, self._chords.read(payload), error, record.task_id)

    def _fail_body(
        self, transaction: Executor, chord: Chord, error: Any, culprit: str, called: Any = ()
    ) -> None:
        if not chord.outlasts_failures:
            plan = self._canvases.new_plan()
            casualties.add(self._app, plan, chord.body, error, culprit, chord.route, called)
            plan.commit(transaction)


def _has_all_results(transaction: Executor, join: Join) -> bool:
    """A duplicate of an operation that replaced itself holds its place until it is answered."""
    return not chords.lacks_a_result(transaction, join.id, REPLACED_PREFIX)
