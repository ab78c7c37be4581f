"""Erases what Celery holds of a call that is being forgotten."""

from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.utils import json

from ...jobs.admin.retention import FORGOTTEN
from ...jobs.base.codec import OMITTED
from ...jobs.base.text import describe
from ...jobs.errors import OperationFailed, SetupError, Unavailable
from ...models.outbox import Message
from ...models.states import State
from .serialisation import KombuCodec, dump, serializer_for


class CeleryCopies:
    def __init__(self, app: Any, codec: KombuCodec) -> None:
        self._app = app
        self._codec = codec

    def without_arguments(self, message: Message) -> Message:
        """It still carries the outcome to its caller, and to what follows it."""
        try:
            _, _, followers = self._codec.load(message.body)
        except Exception as error:
            raise SetupError(
                f"Its message cannot be read here ({describe(error)}). "
                "Forget it from an app that accepts the task's serialiser."
            ) from None
        envelope = json.loads(message.envelope)
        for shown in ("argsrepr", "kwargsrepr"):
            envelope.get("headers", {}).pop(shown, None)
        body = dump(((), {}, followers), serializer_for(message.body.unpack()[1], "json"))
        return message._replace(envelope=json.dumps(envelope), body=body)

    def erase_results(self, key: str, task_ids: list[str], state: str) -> None:
        """Each is replaced, because a caller would wait for ever on one that is missing."""
        backend = self._app.backend
        # The RPC backend keeps nothing: its results are messages to their callers.
        if isinstance(backend, DisabledBackend | RPCBackend):
            return
        try:
            for task_id in task_ids:
                if backend.get_task_meta(task_id, cache=False)["status"] == states.PENDING:
                    continue
                backend.forget(task_id)
                if state == State.SUCCEEDED:
                    backend.store_result(task_id, {OMITTED: FORGOTTEN}, states.SUCCESS)
                else:
                    error = OperationFailed(f"{key!r} ended {state}, and {FORGOTTEN}.", state)
                    backend.store_result(task_id, error, states.FAILURE)
        except Exception as error:
            raise Unavailable(
                f"{key!r} is erased in Postgres, but not in Celery's result backend "
                f"({describe(error)}). Forget it again when that works."
            ) from None
