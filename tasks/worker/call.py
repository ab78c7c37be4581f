"""One request for a guarded task, as a delivery for the guard."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...jobs.base.text import describe
from ...jobs.definitions.keys import valid_key
from ...jobs.errors import KeyConflict, NotApplied
from ...jobs.execution.delivery import Delivery, Mode
from ...jobs.liveness.leases import new_token
from ...jobs.operations.endings import RetryRequested
from ...models.outbox import Message
from ...models.states import State
from ..messages.envelope import KEY_HEADER, is_from_outbox, slot_of
from ..messages.notes import notes_of
from ..messages.serialisation import serializer_for
from ..patches.tasks import is_refusal_by_pydantic
from ..sending.compose import Composer
from ..task import DeferredRetry, OnceTask, definition_of, run_body

Arguments = tuple[list[Any], dict[str, Any]]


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
        self._notes = notes_of(request)
        self._serializer = serializer_for(self._notes.get("content_type"), task.serializer)
        self.sends_events = bool(self._notes.get("sends_events"))
        self.slot = slot_of(request.headers)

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
        )

    def _compose(self) -> tuple[Message, list[Any], dict[str, Any]]:
        return self._composer.of_request(self.task, self.request, self._serializer)

    def _body(self, args: Sequence[Any], kwargs: Mapping[str, Any], retries: int) -> Any:
        self.request.retries = retries
        try:
            return run_body(self.task, self.request, args, kwargs)
        except DeferredRetry as retry:
            raise RetryRequested(
                retry.cause, retry.countdown, self._changed(retry.changes)
            ) from None
        except Exception as error:
            if is_refusal_by_pydantic(self.task, error):
                raise NotApplied(describe(error), retry=False) from error
            raise

    def _changed(self, changes: Mapping[str, Any]) -> Message | None:
        """The message for a retry with other options, or with other values in `ignore_args`."""
        if not changes:
            return None
        options = dict(changes)
        # As recorded: the body may have changed the objects that it was given.
        before = self._recorded_arguments(self.key) or ([], {})
        args, kwargs = options.pop("args", before[0]), options.pop("kwargs", before[1])
        if "headers" in options:
            options["headers"] = {**self.request.headers, **options["headers"]}
        signature = self.task.signature_from_request(self.request, args, kwargs, **options)
        message, args, kwargs = self._composer.of_signature(signature, self.task)
        if names := definition_of(self.task).differences(before, (args, kwargs)):
            raise KeyConflict(
                f"retry() cannot change {', '.join(names)} of {self.key!r}. "
                "Send a new call, or list the parameter in ignore_args."
            )
        return message
