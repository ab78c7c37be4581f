"""Puts a call of a guarded task through the guard, and acts out the answer in Celery's terms."""

import inspect
import logging
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from celery import signals, states, uuid
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry, TaskPredicate
from kombu.exceptions import OperationalError

from ...jobs.base.text import describe
from ...jobs.definitions.keys import valid_key
from ...jobs.errors import InvalidCall, KeyConflict, NotApplied, OnceproofError, OperationFailed
from ...jobs.execution.context import current_slot
from ...jobs.execution.guard import Guard, new_token
from ...jobs.operations.delivery import Answer, Delivery, Mode, Verb
from ...jobs.operations.endings import RetryRequested
from ...models.outbox import Message
from ...models.states import State
from ..messages.envelope import KEY_HEADER, is_from_outbox, slot_of
from ..messages.serialisation import serializer_for
from ..names import NOTES_PROPERTY
from ..patches import result_backend
from ..sending.compose import Composer
from ..task import DeferredRetry, OnceTask
from . import announcements

logger = logging.getLogger("onceproof")

_HOOKS = frozenset({"on_success", "on_failure", "on_retry", "after_return"})


class Call:
    """One request for a guarded task."""

    def __init__(self, task: OnceTask, request: Any, calls: "Calls", mode: Mode) -> None:
        self.task = task
        self.request = request
        self.unthrown_retry: DeferredRetry | None = None
        self.acknowledge: Any = None
        self._composer = calls.composer
        self._recorded_arguments = calls.guard.recorded_arguments
        request.headers = request.headers or {}
        request._onceproof_call = self
        notes = (request.properties or {}).get(NOTES_PROPERTY, {})
        self._serializer = serializer_for(notes.get("content_type"), task.serializer)
        self.sends_events = bool(notes.get("sends_events"))
        self.slot = slot_of(request.headers)

        given_key = request.headers.get(KEY_HEADER)
        identity, message = None, self._message
        if not is_from_outbox(request.headers, request.id):
            # Now, before the body can change its arguments.
            built, args, kwargs = self._built(request.args, request.kwargs)
            identity = task._definition.identify(args, kwargs, given_key, valid_key(request.id))
            message = lambda: built  # noqa: E731
        self.delivery = Delivery(
            definition=task._definition,
            key=identity.key if identity else valid_key(given_key),
            identity=identity,
            task_id=request.id,
            args=request.args,
            kwargs=request.kwargs,
            body=self._body,
            message=message,
            token=notes.get("token") or new_token(),
            mode=mode,
            withdrawn=State(notes["withdrawn"]) if "withdrawn" in notes else None,
            is_followed=mode is Mode.WORKER
            and bool(request.callbacks or request.chain or request.chord or request.errbacks),
        )

    def close(self) -> None:
        """Undoes its reference cycles. A batch's would reach the collector's oldest generation."""
        del self.request._onceproof_call, self.delivery

    def _message(self) -> Message:
        return self._built(self.request.args, self.request.kwargs)[0]

    def _built(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Message, list[Any], dict[str, Any]]:
        return self._composer.of_request(self.task, self.request, args, kwargs, self._serializer)

    def _body(self, args: Sequence[Any], kwargs: Mapping[str, Any], retries: int) -> Any:
        self.request.retries = retries
        self.unthrown_retry = None
        is_pushed = self.task.request_stack.top is not self.request
        if is_pushed:
            self.task.request_stack.push(self.request)
        try:
            value = self.task._run_unguarded(*args, **kwargs)
            if self.unthrown_retry:
                raise self.unthrown_retry
        except DeferredRetry as retry:
            raise RetryRequested(
                retry.cause, retry.countdown, self._changed(retry.changes)
            ) from None
        except Exception as error:
            if _is_refusal_by_pydantic(self.task, error):
                raise NotApplied(describe(error), retry=False) from error
            raise
        finally:
            if is_pushed:
                self.task.request_stack.pop()
        return value

    def _changed(self, changes: Mapping[str, Any]) -> Message | None:
        """The message for a retry with other options, or with other values in `ignore_args`."""
        if not changes:
            return None
        options = dict(changes)
        # As recorded: the body may have changed the objects that it was given.
        before = self._recorded_arguments(self.delivery.key) or ([], {})
        args, kwargs = options.pop("args", before[0]), options.pop("kwargs", before[1])
        if "headers" in options:
            options["headers"] = {**self.request.headers, **options["headers"]}
        signature = self.task.signature_from_request(self.request, args, kwargs, **options)
        message, args, kwargs = self._composer.of_signature(signature, self.task)
        if names := self.task._definition.differences(before, (args, kwargs)):
            raise KeyConflict(
                f"retry() cannot change {', '.join(names)} of {self.delivery.key!r}. "
                "Send a new call, or list the parameter in ignore_args."
            )
        return message


class Calls:
    def __init__(self, guard: Guard, composer: Composer) -> None:
        self.guard = guard
        self.composer = composer

    def handle(self, task: OnceTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        request = task.request
        if request.called_directly or hasattr(request, "_onceproof_call"):
            request = Context(id=uuid(), args=args, kwargs=kwargs, headers={})
            return self._inline(Call(task, request, self, Mode.DIRECT))
        if request.is_eager:
            return self._inline(Call(task, request, self, Mode.EAGER))
        call = Call(task, request, self, Mode.WORKER)
        try:
            answer = self._run(call)
        except Exception as error:
            raise redelivery(error) from None
        call.acknowledge = partial(self._acknowledge, call, answer, sys.exception())
        result_backend.prevent(task.backend, request, answer)
        announcements.announce(call, answer)
        if answer.was_given:
            request.callbacks = request.chain = request.errbacks = None
        if answer.verb is Verb.RETURN:
            return answer.value
        if answer.verb is Verb.REVOKE:
            _store_revoked(call)
        elif answer.gives_way and task.track_started:
            _store_again(call, answer)
        answer.error = as_celery_error(answer)
        raise answer.error

    def _run(self, call: Call) -> Answer:
        reset = current_slot.set(call.slot)
        try:
            return self.guard.run(call.delivery)
        finally:
            current_slot.reset(reset)

    def _inline(self, call: Call) -> Any:
        answer = self._run(call)
        self.guard.acknowledge(call.delivery, answer, at_once=True)
        if answer.verb is Verb.RETURN:
            return answer.value
        raise as_celery_error(answer)

    def _acknowledge(
        self, call: Call, answer: Answer, handled: BaseException | None, retval: object
    ) -> None:
        raised = sys.exception()
        backend_failed = raised is not handled and not _is_users_fault(raised)
        broker_failed = isinstance(retval, OperationalError) and retval is not answer.error
        try:
            if not backend_failed and not broker_failed:
                # Answering twice would send the followers twice, so their window is kept short.
                self.guard.acknowledge(call.delivery, answer, at_once=call.delivery.is_followed)
        finally:
            if answer.let_go:
                answer.let_go()


@signals.task_postrun.connect(weak=False)
def _after_celery_has_answered(task: Any, retval: object = None, **_: Any) -> None:
    call = getattr(task.request, "_onceproof_call", None)
    if call is not None and call.acknowledge is not None:
        acknowledge, call.acknowledge = call.acknowledge, None
        acknowledge(retval)
        if isinstance(retval, Ignore | Retry):
            # Its frames hold Celery's large copy of them, in a cycle that is collected late.
            retval.__traceback__ = None


def _is_users_fault(error: BaseException | None) -> bool:
    """A hook or an errback that raises, or a follower that refuses the result, would do so again.

    Answering again would only repeat the followers that were sent before it, without end.
    """
    if error is None or isinstance(error, TypeError | InvalidCall | KeyConflict):
        return error is not None
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not _HOOKS.isdisjoint(names) or ("_call_task_errbacks", "__call__") in pairwise(names)


def redelivery(error: Exception) -> Reject:
    known = isinstance(error, OnceproofError)
    logger.error(
        "A message goes back to its queue: %s", describe(error), exc_info=None if known else error
    )
    time.sleep(1)  # it comes straight back
    return Reject(describe(error), requeue=True)


def as_celery_error(answer: Answer) -> Any:
    record = answer.record
    if answer.verb is Verb.RETRY and record and record.due_at:
        delay = max(0.0, (record.due_at - record.now).total_seconds())
        return Retry(exc=answer.error, when=round(delay, 3))
    if answer.verb is not Verb.RAISE or answer.error is None:
        return Ignore()
    if isinstance(answer.error, TaskPredicate):  # Celery would obey it, and store no outcome
        return OperationFailed(f"The task raised {describe(answer.error)}.")
    return answer.error


def _store_again(call: Call, answer: Answer) -> None:
    """Celery has just written STARTED, perhaps over the outcome that the other copy stored."""
    task, request = call.task, call.request
    if not (task.ignore_result if request.ignore_result is None else request.ignore_result):
        state = states.FAILURE if answer.error else states.SUCCESS
        task.backend.store_result(request.id, answer.error or answer.value, state, request=request)


def _store_revoked(call: Call) -> None:
    """What Celery does for a message that it drops itself."""
    task, request = call.task, call.request
    expired = call.delivery.withdrawn is State.EXPIRED
    stores = not request.ignore_result or task.store_errors_even_if_ignored
    reason = "expired" if expired else "revoked"
    task.backend.mark_as_revoked(request.id, reason, request=request, store_result=stores)
    signals.task_revoked.send(task, request=request, terminated=False, signum=None, expired=expired)


def _is_refusal_by_pydantic(task: OnceTask, error: Exception) -> bool:
    """Whether `pydantic=True` refused the arguments, which it does before the body starts."""
    if type(error).__module__.partition(".")[0] not in ("pydantic", "pydantic_core"):
        return False
    body = getattr(inspect.unwrap(type(task).run), "__code__", None)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raised_in_celery = any(f.f_globals.get("__name__") == "celery.app.base" for f in frames[-2:])
    return raised_in_celery and all(frame.f_code is not body for frame in frames)
