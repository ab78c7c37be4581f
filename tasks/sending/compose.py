"""Makes stored messages: from a signature that is enqueued, or from a delivery that is claimed."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from celery import Signature, signals

from ...jobs.definitions.keys import valid_key
from ...jobs.definitions.task import Call, Identity
from ...jobs.errors import InvalidCall, KeyConflict
from ...jobs.outbox.enqueue import Submission, WriteBody, batch_of
from ...jobs.outbox.sent_calls import SentCall
from ...models.outbox import Message
from ...models.payload import Payload
from ...models.transitions import NewOperation
from ..messages import envelope, routes
from ..messages.options import given_by_sender
from ..messages.serialisation import NO_FOLLOWERS, KombuCodec
from ..patches.tasks import with_models_dumped
from ..task import OnceTask, definition_of
from . import signatures
from .headers import Address, Addresser, depends_only_on_name
from .notices import Notice

_Reusable = dict[str, Address] | None
_REQUEST_HEADERS = (*envelope.DEFAULT_HEADERS, "root_id", "argsrepr", "kwargsrepr")


class Timed(NamedTuple):
    message: Message
    delay: float
    not_before: str | None


class Composed(NamedTuple):
    """A call of `send_task`."""

    timed: Timed
    call: SentCall | None  # None unless the task is guarded
    notice: Notice | None

    @property
    def key(self) -> str | None:
        return self.call.submission.new.key if self.call else None


class Composer:
    def __init__(
        self, app: Any, codec: KombuCodec, check_links: Callable[[Mapping[str, Any]], None]
    ) -> None:
        self._app = app
        self._codec = codec
        self._check_links = check_links
        self._addresser = Addresser(app)

    def submission(self, signature: Any, key: object = None) -> Submission:
        return self._submission(signature, key, self._addresser.reusable())

    def submissions(self, many: Iterable[Any]) -> list[Submission]:
        reusable = self._addresser.reusable()
        return batch_of(
            (self._submission(s, None, reusable), (s.args, s.kwargs), partial(self._writer, s))
            for s in map(signatures.single, many)
        )

    def sent(
        self,
        name: str,
        task: Any,
        task_id: str,
        call: Call,
        options: Mapping[str, Any],
        *,
        tells_tracers: bool,
    ) -> Composed:
        reusable = self._addresser.reusable()
        if isinstance(task, OnceTask) and (options.get("countdown") or options.get("eta")):
            self._codec.check_options(options)
            delay, eta = signatures.timing(options, self._app)
            eta = eta or (self._app.now() + timedelta(seconds=delay)).isoformat()
            headers = {**(options.get("headers") or {}), envelope.ETA_HEADER: eta}
            options = {**options, "headers": headers}
        timed, args, kwargs, notice = self._write(
            name, task, valid_key(task_id), call, options, reusable, tells_tracers=tells_tracers
        )
        if not isinstance(task, OnceTask):
            return Composed(timed, None, notice)
        definition = definition_of(task)
        stored = envelope.opened(timed.message.envelope)
        new = NewOperation(*definition.identify(args, kwargs, _given_key(stored), task_id), *timed)
        submission = Submission(new, definition, args, kwargs)
        return Composed(timed, SentCall(submission, bool(stored.get("followed"))), notice)

    def of_request(
        self, task: Any, request: Any, serializer: str
    ) -> tuple[Message, list[Any], dict[str, Any]]:
        """The message that would deliver this request again, and the arguments that it holds."""
        args, kwargs = request.args, request.kwargs
        followers = {name: getattr(request, name) for name in NO_FOLLOWERS}
        if request.is_eager or request.called_directly:
            args, kwargs = with_models_dumped(task, args, kwargs, serializer)
            body, args, kwargs = self._codec.as_received(args, kwargs, followers, serializer)
        else:
            body, _ = self._codec.dump_call(args, kwargs, followers, serializer, is_delivered=True)
        headers = {
            name: request.__dict__[name] for name in _REQUEST_HEADERS if name in request.__dict__
        }
        delivery = request.delivery_info or {}
        route = None
        if delivery.get("routing_key") or delivery.get("exchange"):
            route = delivery.get("exchange") or "", delivery.get("routing_key") or ""
        properties = {
            **given_by_sender(request.properties),
            "priority": delivery.get("priority") or None,
            "reply_to": request.reply_to,
            "compression": request.__dict__.get("compression"),
        }
        sealed = envelope.seal(
            request.id,
            {**(request.headers or {}), **headers},
            properties,
            route,
            followed=any(followers.values()),
        )
        queue = routes.queue_behind(self._app, *route) if route else None
        return Message(task.name, request.id, queue, sealed, body), list(args), dict(kwargs)

    def of_signature(
        self, signature: Signature, task: Any
    ) -> tuple[Message, list[Any], dict[str, Any]]:
        """For a retry. Celery's signature for one leaves out what was meant for the broker."""
        signature["options"] = {**given_by_sender(task.request.properties), **signature["options"]}
        timed, args, kwargs = self._compose(signature, task, None)
        return timed.message, args, kwargs

    def _submission(self, signature: Any, key: object, reusable: _Reusable) -> Submission:
        signature = signatures.single(signature)
        name, options = signature["task"], signature["options"]
        task = self._app.tasks.get(name)
        if task is not None and not isinstance(task, OnceTask):
            raise InvalidCall(
                f"{name} has no guard, so it cannot be an operation. Define it with @once.task, "
                "or send it at least once with once.publish()."
            )
        header = _given_key(options)
        if key is not None and header is not None and key != header:
            raise KeyConflict(f"key={key!r} disagrees with the operation_key header {header!r}.")
        key = header if key is None else key
        if task is None and key is None:
            raise InvalidCall(
                f"This process does not have the task {name!r}, so it cannot make its key. "
                "Import the task, or pass key=."
            )
        if options:
            self._check_links(options)
        timed, args, kwargs = self._compose(signature, task, reusable)
        if task is None:
            identity = Identity(valid_key(key))
        else:
            identity = definition_of(task).identify(args, kwargs, key, timed.message.task_id)
        return Submission(
            NewOperation(*identity, *timed), task and definition_of(task), args, kwargs
        )

    def _compose(
        self, signature: Signature, task: Any, reusable: _Reusable
    ) -> tuple[Timed, list[Any], dict[str, Any]]:
        options = signature["options"]
        task_id = valid_key(options["task_id"]) if options.get("task_id") else signatures.new_id()
        call = signature["args"], signature["kwargs"]
        timed, args, kwargs, notice = self._write(
            signature["task"], task, task_id, call, options, reusable, tells_tracers=True
        )
        if notice:  # whoever commits it does not come back here
            notice.after_publish()
        return timed, args, kwargs

    def _write(
        self,
        name: str,
        task: Any,
        task_id: str,
        call: Call,
        options: Mapping[str, Any],
        reusable: _Reusable,
        *,
        tells_tracers: bool,
    ) -> tuple[Timed, list[Any], dict[str, Any], Notice | None]:
        if options:
            self._codec.check_options(options)
        serializer = self._serializer(task, options)
        followers = signatures.followers(options) if options else NO_FOLLOWERS
        args, kwargs = with_models_dumped(task, *call, serializer)
        body, args, kwargs = self._codec.as_received(args, kwargs, followers, serializer)
        if reusable is None or not depends_only_on_name(task, options):
            reusable = {}
        if name not in reusable:
            followers = dict(followers)
            reusable[name] = self._addresser.address(
                name, task, task_id, (args, kwargs, followers), options, tells_tracers=tells_tracers
            )
            if tells_tracers and signals.before_task_publish.receivers:  # they may change the body
                body, args, kwargs = self._codec.as_received(args, kwargs, followers, serializer)
        queue, sealed, notice = reusable[name]
        timing = signatures.timing(options, self._app) if options else (0.0, None)
        return Timed(Message(name, task_id, queue, sealed, body), *timing), args, kwargs, notice

    def _writer(self, signature: Signature, submission: Submission) -> WriteBody | None:
        """What writes the same body again, from the arguments that the key was made of."""
        message, args, kwargs = submission.new.message, submission.args, submission.kwargs
        serializer = self._serializer(self._app.tasks.get(message.task), signature.options)
        followers = signatures.followers(signature.options)

        def write() -> Payload:
            return self._codec.dump_call(args, kwargs, followers, serializer)[0]

        may_have_changed = bool(signals.before_task_publish.receivers)
        return None if may_have_changed and write() != message.body else write

    def _serializer(self, task: Any, options: Mapping[str, Any]) -> Any:
        return options.get("serializer") or (
            task.serializer if task else self._app.conf.task_serializer
        )


def _given_key(options: Mapping[str, Any]) -> object:
    headers = options.get("headers")
    return headers.get(envelope.KEY_HEADER) if isinstance(headers, Mapping) else None
