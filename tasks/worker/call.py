"""One request for a guarded task, as a delivery for the guard."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from celery.exceptions import Ignore, Reject

from ...jobs.base.text import describe
from ...jobs.definitions.keys import valid_key
from ...jobs.definitions.policy import Effect
from ...jobs.errors import KeyConflict, NotApplied
from ...jobs.execution.context import current_operation, has_given_idempotency_key
from ...jobs.execution.delivery import Answer, Delivery, Mode
from ...jobs.execution.receipt import Continued
from ...jobs.liveness.leases import new_token
from ...jobs.operations.endings import NotStarted, Requeued, RetryRequested
from ...jobs.operations.outcomes import Outcome
from ...models.outbox import Message
from ...models.states import State
from ..canvases import failures, plain_replacements
from ..messages.envelope import ETA_HEADER, KEY_HEADER, is_from_outbox, slot_of
from ..messages.notes import notes_of
from ..messages.serialisation import serializer_for
from ..patches.tasks import is_refusal_by_pydantic
from ..sending.compose import Composer
from ..task import DeferredRetry, OnceTask, definition_of, run_before_start, run_body
from .started import note_started

Arguments = tuple[list[Any], dict[str, Any]]
_REQUEUE_AFTER = 1.0  # at once, a body that always rejects would spin on Postgres


class Call:
    def __init__(
        self,
        task: OnceTask,
        request: Any,
        composer: Composer,
        recorded_arguments: Callable[[str], Arguments | None],
    ) -> None:
        self.task = task
        self.request = request
        self._composer = composer
        self._recorded_arguments = recorded_arguments
        request.headers = request.headers or {}
        request.eta = request.headers.pop(ETA_HEADER, request.eta)
        self._notes = notes_of(request)
        self._serializer = serializer_for(self._notes.get("content_type"), task.serializer)
        self.sends_events = bool(self._notes.get("sends_events"))
        self.slot = slot_of(request.headers)
        self.has_run = False
        self._kwargs: Mapping[str, Any] = {}  # the body's, with the defaults that the call kept
        self._for_retry: Arguments | None = None

        given_key = request.headers.get(KEY_HEADER)
        self._identity, self._message = None, None
        if not is_from_outbox(request.headers, request.id):
            # Now, before the body can change its arguments.
            self._message, args, kwargs = self._compose()
            self._identity = definition_of(task).identify(
                args, kwargs, given_key, valid_key(request.id)
            )
        self.key = self._identity.key if self._identity else valid_key(given_key)

    @property
    def ignores_result(self) -> bool:
        asked = self.request.ignore_result
        return bool(self.task.ignore_result if asked is None else asked)

    @property
    def stores_errors(self) -> bool:
        return not self.ignores_result or bool(self.task.store_errors_even_if_ignored)

    @property
    def withdrawn(self) -> State | None:
        return State(self._notes["withdrawn"]) if "withdrawn" in self._notes else None

    def is_due_hooks(self, answer: Answer) -> bool:
        """For its own attempt, or its own refusal. Not for what the record says of another's."""
        return self.has_run or answer.record is None

    def delivery(self, mode: Mode) -> Delivery:
        request = self.request
        return Delivery(
            definition=definition_of(self.task),
            key=self.key,
            identity=self._identity,
            task_id=request.id,
            args=request.args,
            kwargs=request.kwargs,
            body=self._body,
            message=lambda: self._message or self._compose()[0],
            token=self._notes.get("token") or new_token(),
            mode=mode,
            withdrawn=self.withdrawn,
            is_followed=mode is Mode.WORKER
            and bool(request.callbacks or request.chain or request.chord or request.errbacks),
            stored_outcome=self._stored_outcome,
            headers=request.headers,
        )

    def _stored_outcome(self, task_id: str) -> Outcome | None:
        return plain_replacements.stored_outcome(self.task.backend, self.key, task_id)

    def _compose(self) -> tuple[Message, list[Any], dict[str, Any]]:
        return self._composer.of_request(self.task, self.request, self._serializer)

    def _body(self, args: Sequence[Any], kwargs: Mapping[str, Any], retries: int) -> Any:
        task, request = self.task, self.request
        if self._for_retry:  # an eager one, which gets no new message
            args, kwargs = request.args, request.kwargs = deepcopy(self._for_retry)
        request.retries, self.has_run, self._kwargs = retries, True, kwargs
        if request.delivery_info and current_operation().attempt > retries + 1:
            request.delivery_info["redelivered"] = True  # a body that requeues itself looks here
        try:
            if task.track_started and not self.ignores_result:
                note_started(task, request)
            run_before_start(task, request, args, kwargs)
        except Exception as error:
            raise NotStarted(self._as_meant(error) or error) from None
        # A list, because the body sees a copy of the request.
        replacements: list[Continued] = []
        request.replacements = replacements
        try:
            value = run_body(task, request, self._as_given(args), kwargs)
            return replacements[-1] if replacements else value
        except Exception as error:
            if replacements and isinstance(error, Ignore):
                return replacements[-1]
            if meant := self._as_meant(error):
                raise meant from None
            if is_refusal_by_pydantic(task, error):
                raise NotApplied(describe(error), retry=False) from error
            raise

    def _as_given(self, args: Sequence[Any]) -> Sequence[Any]:
        """An errback's request, error and traceback have travelled as plain data."""
        request = self.request
        if not (request.headers.get(failures.ERRBACK_HEADER) and failures.is_as_data(args)):
            return args
        at_hand = getattr(request, "failure", None)
        failure = at_hand or failures.from_data(self.task.app, args[:3], self._recorded_arguments)
        return [*failure, *args[3:]]

    def _as_meant(self, error: Exception) -> Exception | None:
        """In the guard's terms, if it is a request to run again."""
        request = self.request
        if isinstance(error, DeferredRetry):
            return RetryRequested(error.cause, error.countdown, self._changed(error.changes))
        has_a_queue = not (request.is_eager or request.called_directly)
        if isinstance(error, Reject) and error.requeue and has_a_queue:
            cause = error.reason if isinstance(error.reason, Exception) else error
            return Requeued(cause, _REQUEUE_AFTER)
        return None

    def _changed(self, changes: Mapping[str, Any]) -> Message | None:
        """The message for a retry with other options or arguments."""
        if not changes:
            return None
        options = dict(changes)
        # As recorded: the body may have changed the objects that it was given.
        before = self._recorded_arguments(self.key) or ([], {})
        before[1].update({n: v for n, v in self._kwargs.items() if n not in self.request.kwargs})
        signature = definition_of(self.task).parameters.signature
        given = options.pop("args", None), options.pop("kwargs", None)
        args, kwargs = _with_the_rest(signature, before, *given)
        if "headers" in options:
            options["headers"] = {**self.request.headers, **(options["headers"] or {})}
        retry = self.task.signature_from_request(self.request, args, kwargs, **options)
        message, args, kwargs = self._composer.of_signature(retry, self.task)
        definition = definition_of(self.task)
        names = definition.differences(before, (args, kwargs))
        if names and not self._may_change_arguments():
            raise KeyConflict(
                f"retry() cannot change {', '.join(names)} of {self.key!r}. "
                "Send a new call, or list the parameter in ignore_args."
            )
        if not definition.policy.review:
            self._for_retry = args, kwargs
        return message

    def _may_change_arguments(self) -> bool:
        """Only if nothing rests on them: no key, seat, approval, `reconcile` or provider."""
        definition = definition_of(self.task)
        policy = definition.policy
        is_repeatable = policy.effect is Effect.TRANSACTIONAL or (
            policy.effect is Effect.IDEMPOTENT and policy.key_window is None
        )
        has_key = definition.has_key or self.key != self.request.id
        return is_repeatable and not (
            has_key or definition.is_gated or policy.reconciles or has_given_idempotency_key()
        )


def _with_the_rest(
    signature: inspect.Signature, before: Arguments, args: Any, kwargs: Any
) -> Arguments:
    """A retry that gives one kind of argument keeps the other, but for those that it names anew."""
    if args is not None and kwargs is not None:
        return list(args), dict(kwargs)
    places = {
        parameter.name: place
        for place, parameter in enumerate(signature.parameters.values())
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    if args is not None:
        taken = {name for name, place in places.items() if place < len(args)}
        return list(args), {name: value for name, value in before[1].items() if name not in taken}
    args, kwargs = list(before[0]), dict(before[1] if kwargs is None else kwargs)
    for name, place in places.items():
        if place < len(args) and name in kwargs:
            args[place] = kwargs.pop(name)
    return args, kwargs
