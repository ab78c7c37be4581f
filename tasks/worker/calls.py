"""Puts a call of a guarded task through the guard, and acts out the answer in Celery's terms."""

import inspect
import logging
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from uuid import NAMESPACE_OID, uuid5

from celery import signals, uuid
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry, TaskPredicate, TaskRevokedError

from ...jobs.base.persistence import persistently
from ...jobs.base.redacted_errors import redacted_error
from ...jobs.base.redaction import secrets_of_call
from ...jobs.base.text import describe
from ...jobs.errors import InvalidCall, KeyConflict, OnceproofError, OperationFailed
from ...jobs.execution.context import current_slot
from ...jobs.execution.delivery import Answer, Delivery, Mode, Verb
from ...jobs.execution.guard import Guard
from ...jobs.execution.inline import run_inline
from ...jobs.execution.pack import Pack
from ...models import operations, outbox
from ...models.states import State
from .. import hooks
from ..canvases import failures, plain_replacements
from ..canvases.canvases import Canvases
from ..canvases.chord_endings import ChordEndings
from ..canvases.followers import Followers, id_in_canvas
from ..messages.envelope import REPLACES_HEADER
from ..messages.secret_parameters import secrets_of
from ..names import APP_ATTRIBUTE
from ..patches.backend_hooks import around
from ..patches.first_results import as_first_result
from ..sending.compose import Composer
from ..task import OnceTask, is_in_body, refuse_to_block_the_loop
from . import announcements, copies, false_failures
from .call import Arguments, Call
from .log_records import key_of_request, secrets_of_request

logger = logging.getLogger("onceproof")

_HOOKS = ("on_success", "on_failure", "on_retry", "after_return")


class _Answered(NamedTuple):
    """An answer that Celery is acting on, until its `task_postrun`."""

    guard: Guard
    followers: Followers | None
    call: Call
    delivery: Delivery
    answer: Answer
    handled: BaseException | None  # what was being handled already when the task was called


_answered: ContextVar[_Answered | None] = ContextVar("onceproof_answered", default=None)
current_pack: ContextVar[Pack | None] = ContextVar("onceproof_pack", default=None)


class Calls:
    def __init__(
        self, guard: Guard, composer: Composer, canvases: Canvases, chord_endings: ChordEndings
    ) -> None:
        self.guard = guard
        self._composer = composer
        self._canvases = canvases
        self._chord_endings = chord_endings

    def _new(self, task: OnceTask, request: Any) -> Call:
        return Call(task, request, self._composer, self._recorded_arguments)

    def handle(self, task: OnceTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        request = task.request
        if is_direct := request.called_directly or _has_had_its_call(task):
            refuse_to_block_the_loop(task)
            request = _direct_request(task, args, kwargs)
        reset = secrets_of_call.set(partial(secrets_of, task, (request,)))
        try:
            if is_direct:
                return self._inline(self._new(task, request), Mode.DIRECT)
            if request.is_eager:
                return self._inline(self._from_celery(task, request), Mode.EAGER)
            return self._in_worker(self._from_celery(task, request))
        finally:
            secrets_of_call.reset(reset)

    def _from_celery(self, task: OnceTask, request: Any) -> Call:
        try:
            return self._new(task, request)
        except Exception as error:  # such as a key function's
            refusal = redacted_error(error)
        raise refusal  # out here, or the original would be its context

    def _in_worker(self, call: Call) -> Any:
        task, request, delivery = call.task, call.request, call.delivery(Mode.WORKER)
        key_of_request.set(call.key)
        secrets_of_request.set(partial(secrets_of, task, (request,)))
        reset = current_slot.set(call.slot)
        try:
            answer = self.guard.run(delivery, current_pack.get())
        except Exception as error:
            raise _redelivery(error) from None
        finally:
            current_slot.reset(reset)
        if not answer.is_plain_success:
            answer = self._as_told(call, delivery, answer)
        error_for_celery = None if answer.verb is Verb.RETURN else _as_celery_error(answer)
        answered = answer if error_for_celery is None else answer._replace(error=error_for_celery)
        backend, followers = task.backend, None
        if delivery.is_followed and answer.verb not in (Verb.PARK, Verb.RETRY):
            followers = Followers(
                self._canvases,
                self._chord_endings,
                request,
                delivery,
                answer,
                self.guard.claims.ttl,
            )
        around(backend, "mark_as_done", _mark_as_done)
        _answered.set(_Answered(self.guard, followers, call, delivery, answered, sys.exception()))
        around(backend, "mark_as_failure", _mark_as_failure)
        false_failures.expect(request, answer)
        announcements.announce(call, answer)
        if error_for_celery is None:
            return answer.value
        if answer.verb is Verb.REVOKE:
            _store_revoked(call, followers)
        raise error_for_celery

    def _as_told(self, call: Call, delivery: Delivery, answer: Answer) -> Answer:
        answer = _fit_to_write(copies.unless_answered(self.guard, call, delivery, answer))
        is_recorded_error = answer.verb is Verb.RAISE and answer.record is not None
        if is_recorded_error and (first := id_in_canvas(delivery, answer)) != call.request.id:
            with suppress(Exception):  # one id has one error, if the backend can still tell it
                stored = failures.stored_error(self._canvases.app.backend, first)
                answer = answer._replace(error=stored or answer.error)
        if not call.is_due_hooks(answer):
            hooks.silence(call.request)
        return answer

    def _inline(self, call: Call, mode: Mode) -> Any:
        delivery = call.delivery(mode)
        reset = current_slot.set(call.slot)
        try:
            answer = run_inline(self.guard, delivery)
        finally:
            current_slot.reset(reset)
        self.guard.acknowledge(delivery, answer, at_once=True)
        if not call.is_due_hooks(answer):
            hooks.silence(call.request)
        if answer.verb is Verb.RETURN:
            return answer.value
        # Nothing is written of an error that goes straight to its caller.
        raise _as_celery_error(answer if mode is Mode.DIRECT else _fit_to_write(answer))

    def _recorded_arguments(self, key: str) -> Arguments | None:
        attempts = self.guard.attempts
        record = persistently(partial(operations.read, attempts.database, key), key)
        if record is None:
            return None
        # Its message has them as a retry may have changed them.
        body = persistently(partial(outbox.body_of, attempts.database, key, record.task_id), key)
        return attempts.receipts.arguments(*(body or (record.arguments_type, record.arguments)))


def _direct_request(task: OnceTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Context:
    if not failures.is_a_failure(args):
        return Context(id=uuid(), args=args, kwargs=kwargs, headers={})
    # Celery calls this errback in place, for a plain task, and again if that is delivered again.
    failure, rest = args[:3], args[3:]
    return Context(
        id=str(uuid5(NAMESPACE_OID, ascii((task.name, args[0].id, rest, kwargs)))),
        args=[*failures.as_data(task.app, failure, None), *rest],
        kwargs=kwargs,
        headers={failures.ERRBACK_HEADER: True},
        failure=failure,
    )


def _followers_of(request: Any) -> Followers | None:
    answered = _answered.get()
    return answered.followers if answered and answered.call.request is request else None


def _mark_as_done(
    backend: Any, mark: Any, task_id: str, result: Any, request: Any = None, *more: Any, **how: Any
) -> None:
    """Only here is the result final: a class of the user's may have wrapped the guard."""
    store = partial(mark, task_id, result, request, *more, **how)
    answered = _answered.get()
    if followers := _followers_of(request):
        followers.of_success(backend, result)
    if answered is None or answered.call.request is not request or answered.call.ignores_result:
        store()
        return
    after_receipt = partial(_after_receipt, answered.delivery.key)
    is_first = answered.answer.is_plain_success and not request.retries
    if is_first and not answered.call.task.track_started:
        as_first_result(backend, store, after_receipt)
    else:
        after_receipt(store)


def _after_receipt(key: str, action: Callable[[], object]) -> None:
    if pack := current_pack.get():
        pack.trail.after_receipt(key, action)
    else:
        action()


def _mark_as_failure(
    backend: Any,
    mark: Any,
    task_id: str,
    exc: BaseException,
    traceback: Any = None,
    request: Any = None,
    *more: Any,
    **how: Any,
) -> None:
    if not false_failures.is_the_answer(request, exc):
        return
    followers, answered = _followers_of(request), _answered.get()
    if answered and exc is answered.answer.error and isinstance(exc.__cause__, Reject):
        exc = exc.__cause__ if isinstance(exc, OperationFailed) else exc  # as Celery stores it
    with followers.failing(backend, exc, traceback) if followers else nullcontext():
        mark(task_id, exc, traceback, request, *more, **how)


def _has_had_its_call(task: OnceTask) -> bool:
    """Whether the task is being called from its own body or hook, under that call's request."""
    answered = _answered.get()
    return is_in_body(task) or (answered is not None and answered.call.request is task.request)


@signals.task_postrun.connect(weak=False)
def _after_celery_has_answered(
    task: Any, retval: object = None, state: str | None = None, **_: Any
) -> None:
    request = task.request
    if not request.is_eager:
        key_of_request.set(None)
        secrets_of_request.set(tuple)
    answered = _answered.get()
    if answered is None or answered.call.request is not request:
        if (request.headers or {}).get(REPLACES_HEADER, 0) == request.id:
            _record_for_the_replaced(task, state, retval)
        return
    _answered.set(None)
    guard, followers, _call, delivery, answer, handled = answered
    raised = sys.exception()  # Celery sends this signal from a `finally`
    backend_failed = raised is not handled and not _is_users_fault(task, raised)
    if not backend_failed and (followers is None or followers.finish()):
        clear = partial(guard.acknowledge, delivery, answer, at_once=delivery.is_followed)
        _after_receipt(delivery.key, clear)
    if isinstance(retval, Ignore | Retry):
        # Its frames hold Celery's large copy of them, in a cycle that is collected late.
        retval.__traceback__ = None


def _record_for_the_replaced(task: Any, state: str | None, value: object) -> None:
    if services := getattr(task.app, APP_ATTRIBUTE, None):
        plain_replacements.record(services.runtime.canvases, task.request.id, state, value)


def _is_users_fault(task: Any, error: BaseException | None) -> bool:
    """A hook that raises would do so again, so answering again would never end."""
    if error is None or isinstance(error, TypeError | InvalidCall | KeyConflict):
        return error is not None
    theirs = (inspect.unwrap(getattr(task, hook)) for hook in _HOOKS)
    code = {getattr(function, "__code__", None) for function in theirs}
    return any(frame.f_code in code for frame, _ in traceback.walk_tb(error.__traceback__))


def _redelivery(error: Exception) -> Reject:
    known = isinstance(error, OnceproofError)
    logger.error(
        "A message will be delivered again: %s", describe(error), exc_info=None if known else error
    )
    time.sleep(1)  # it may come straight back
    return Reject(describe(error), requeue=True)


def _fit_to_write(answer: Answer) -> Answer:
    """Celery logs and stores the error that it gets, and hands it to hooks and errbacks."""
    return answer if answer.error is None else answer._replace(error=redacted_error(answer.error))


def _as_celery_error(answer: Answer) -> Any:
    record = answer.record
    if answer.verb is Verb.RETRY and record and record.due_at:
        delay = max(0.0, (record.due_at - record.now).total_seconds())
        return Retry(exc=answer.error, when=round(delay, 3))
    if answer.verb is not Verb.RAISE or answer.error is None:
        return Ignore()
    if isinstance(answer.error, TaskPredicate):  # Celery would obey it, and store no outcome
        failed = OperationFailed(f"The task raised {describe(answer.error)}.")
        failed.__cause__ = answer.error
        return failed
    return answer.error


def _store_revoked(call: Call, followers: Followers | None) -> None:
    """What Celery does for a message that it drops itself."""
    task, request = call.task, call.request
    expired = call.withdrawn is State.EXPIRED
    reason = "expired" if expired else "revoked"
    error = TaskRevokedError(reason)
    with followers.failing(task.backend, error, None) if followers else nullcontext():
        task.backend.mark_as_revoked(
            request.id, reason, request=request, store_result=call.stores_errors
        )
    signals.task_revoked.send(task, request=request, terminated=False, signum=None, expired=expired)
