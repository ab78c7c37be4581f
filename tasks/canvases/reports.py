"""Tells the callers, errbacks and chords of tasks that will not run."""

from typing import Any

from celery import states, uuid
from celery.app.task import Context

from ...jobs.base.text import describe
from ...jobs.execution.context import current_operation
from ...jobs.execution.receipt import Continued
from ...jobs.operations.outcomes import NOT_RUN, telling_of_failure
from ...models import callers
from ...models.postgres.statement import Executor
from ..messages.serialisation import KombuCodec
from . import failures
from .canvases import Canvases
from .chord_endings import ChordEndings
from .places import place_of


class Reports:
    def __init__(self, canvases: Canvases, chord_endings: ChordEndings, codec: KombuCodec) -> None:
        self._app = canvases.app
        self._canvases = canvases
        self._chord_endings = chord_endings
        self._codec = codec

    def report(self, casualties: list[Any], error: Any, culprit: str | None) -> Continued:
        """Stores their failure now, and records their errbacks with its own receipt."""
        backend, plan = self._app.backend, self._canvases.new_plan()
        cause = (culprit and failures.stored_error(backend, culprit)) or failures.error_from(
            self._app, error
        )
        places = []
        for each in casualties:
            request = Context(each, id=each["id"] or uuid(), delivery_info={}, headers={})
            is_as_it_was = culprit is None or each.get("is_in_group")
            told = cause if is_as_it_was else failures.chord_error(culprit, cause)
            backend.store_result(request.id, told, states.FAILURE, describe(told), request=request)
            if place := place_of(request.chord):
                places.append((place.join_id, request.id, told, each["called"]))
            elif request.chord:
                backend.on_chord_part_return(request, states.FAILURE, told)
            self._canvases.add_errbacks(plan, request.errbacks, (request, told, None), None)
        plan.prepare_backend()

        key = current_operation().key
        ids = [each["id"] for each in casualties if each["id"] and each["leaves_outcome"]]

        def commit(transaction: Executor) -> None:
            plan.commit(transaction)
            callers.add_casualties(transaction, key, ids)
            for failed in places:
                self._chord_endings.fail(transaction, *failed)

        receipt = telling_of_failure(f"{NOT_RUN}: {self._why(error, culprit)}")
        return Continued(commit, self._codec.dump_result(receipt))

    def _why(self, error: Any, culprit: str | None) -> str:
        """What `get()` tells, if the result backend loses their failure."""
        cause = describe(failures.error_from(self._app, error))
        if culprit is None:
            return cause
        with self._canvases.own_commit() as database:
            known = callers.with_outcome(database, [culprit], 0.0)
        return f"{known[0].key if known else culprit!r} raised {cause}"
