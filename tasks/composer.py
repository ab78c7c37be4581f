"""Makes stored messages: from a signature that is enqueued, or from a delivery that is claimed."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from celery import Signature, signals, uuid
from celery.app.task import Task
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_make_aware
from kombu.exceptions import KombuError

from ..jobs.errors import InvalidCall, KeyConflict
from ..jobs.operations.keys import valid_key
from ..jobs.operations.options import is_duration
from ..jobs.outbox.enqueue import Submission
from ..jobs.text import describe
from ..models.outbox import Message
from ..models.transitions import NewOperation
from . import envelope, routes
from .once_task import OnceTask
from .serialisation import NO_FOLLOWERS, KombuCodec, dump, with_models_dumped

_PROPERTIES = ("priority", "delivery_mode", "compression", "message_id", "app_id")
_HEADER_OPTIONS = (
    "group_id",
    "group_index",
    "expires",
    "time_limit",
    "soft_time_limit",
    "root_id",
    "parent_id",
    "ignore_result",
    "argsrepr",
    "kwargsrepr",
    "stamped_headers",
)
_REQUEST_HEADERS = (*envelope.DEFAULT_HEADERS, "root_id", "argsrepr", "kwargsrepr")


class Timed(NamedTuple):
    message: Message
    delay: float
    not_before: str | None


class _Wrapping(NamedTuple):
    queue: str | None
    envelope: str


class Composer:
    def __init__(self, app: Any, codec: KombuCodec) -> None:
        self._app = app
        self._codec = codec
        self._usual: dict[tuple[str, object], _Wrapping] = {}
        self._replies_to_sender = str(app.backend_cls or app.conf.result_backend).startswith("rpc")

    def submission(self, signature: Any, key: object = None) -> Submission:
        signature = _single(signature)
        name, options = signature["task"], signature["options"]
        task = self._app.tasks.get(name)
        if task is not None and not isinstance(task, OnceTask):
            raise InvalidCall(
                f"{name} has no guard, so it cannot be an operation. Define it with @once.task, "
                "or send it at least once with once.publish()."
            )
        header = (options.get("headers") or {}).get(envelope.KEY_HEADER)
        if key is not None and header is not None and key != header:
            raise KeyConflict(f"key={key!r} disagrees with the operation_key header {header!r}.")
        key = header if key is None else key
        if task is None and key is None:
            raise InvalidCall(
                f"This process does not have the task {name!r}, so it cannot make its key. "
                "Import the task, or pass key=."
            )
        timed, args, kwargs = self._compose(signature, task)
        if task is None:
            identity: tuple[str, str | None, str | None] = valid_key(key), None, None
        else:
            identity = task._definition.identify(args, kwargs, key, timed.message.task_id)
        return Submission(NewOperation(*identity, *timed), task and task._definition, args, kwargs)

    def plain(self, signature: Any) -> Timed:
        """A task or a canvas that is no operation. Its ids are fixed, so a resend is a copy."""
        if isinstance(signature, Signature) and signature.get("subtask_type"):
            return self._canvas(signature)
        signature = _single(signature)
        task = self._app.tasks.get(signature["task"])
        timed, args, kwargs = self._compose(signature, task)
        if isinstance(task, OnceTask):
            key = (signature["options"].get("headers") or {}).get(envelope.KEY_HEADER)
            task._definition.key_of(args, kwargs, key, timed.message.task_id)
        return timed

    def of_request(
        self,
        task: Any,
        request: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        serializer: str,
    ) -> tuple[Message, list[Any], dict[str, Any]]:
        """The message that would deliver this request again, and the arguments that it holds."""
        followers = {name: getattr(request, name) for name in NO_FOLLOWERS}
        if request.is_eager or request.called_directly:
            args, kwargs = with_models_dumped(task, args, kwargs, serializer)
            body, args, kwargs = self._codec.as_received(args, kwargs, followers, serializer)
        else:
            body, _ = self._codec.dump_call(args, kwargs, followers, serializer)
        headers = {
            name: request.__dict__[name] for name in _REQUEST_HEADERS if name in request.__dict__
        }
        delivery = request.delivery_info or {}
        route = None
        if delivery.get("routing_key") or delivery.get("exchange"):
            route = delivery.get("exchange") or "", delivery.get("routing_key") or ""
        properties = {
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
        timed, args, kwargs = self._compose(signature, task)
        return timed.message, args, kwargs

    def _compose(self, signature: Signature, task: Any) -> tuple[Timed, list[Any], dict[str, Any]]:
        name, options = signature["task"], signature["options"]
        task_id = valid_key(options["task_id"]) if options.get("task_id") else _new_id()
        serializer = options.get("serializer") or (
            task.serializer if task else self._app.conf.task_serializer
        )
        followers = _followers(options) if options else NO_FOLLOWERS
        args, kwargs = with_models_dumped(task, signature["args"], signature["kwargs"], serializer)
        body, args, kwargs = self._codec.as_received(args, kwargs, followers, serializer)
        if self._is_usual(task, options):
            usual = name, self._app.amqp.router
            if usual not in self._usual:
                self._usual[usual] = self._wrap(
                    name, task, task_id, (args, kwargs, followers), options
                )
            wrapping = self._usual[usual]
        else:
            wrapping = self._wrap(name, task, task_id, (args, kwargs, followers), options)
        message = Message(name, task_id, *wrapping, body)
        return Timed(message, *(self._timing(options) if options else (0.0, None))), args, kwargs

    def _is_usual(self, task: Any, options: Mapping[str, Any]) -> bool:
        """Whether the envelope depends on nothing but the task's name."""
        return (
            not options
            and (
                task is None
                or (task.expires is None and type(task).shadow_name is Task.shadow_name)
            )
            and not signals.before_task_publish.receivers
            and routes.are_static(self._app)
            and self._app.current_worker_task is None
            and not self._replies_to_sender
        )

    def _wrap(
        self,
        name: str,
        task: Any,
        task_id: str,
        body: tuple[Any, Any, Any],
        given: Mapping[str, Any],
    ) -> _Wrapping:
        """What `apply_async` works out, without touching the broker or the result backend."""
        app = self._app
        args, kwargs, followers = body
        defaults = {**task._get_exec_options(), "ignore_result": task.ignore_result} if task else {}
        options = {**{k: v for k, v in defaults.items() if v is not None}, **given}
        if parent := app.current_worker_task:
            options.setdefault("root_id", parent.request.root_id or parent.request.id)
            options.setdefault("parent_id", parent.request.id)
            if app.conf.task_inherit_parent_priority:
                options.setdefault("priority", (parent.request.delivery_info or {}).get("priority"))
        is_routed = (
            task is not None
            or app.amqp.router.lookup_route(name, args, kwargs, options)
            or any(options.get(option) for option in ("queue", "exchange", "routing_key"))
        )
        try:
            options = app.amqp.router.route(options, name, args, kwargs, task)
            queue, route = routes.destination(app, options)
            chosen = (*_HEADER_OPTIONS, *(options.get("stamped_headers") or ()))
            headers = app.amqp.as_task_v2(
                task_id,
                name,
                shadow=options.get("shadow") or (task and task.shadow_name(args, kwargs, options)),
                **{"ignore_result": None, **{o: options[o] for o in chosen if o in options}},
            ).headers
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidCall(
                f"The options for {name} cannot be used: {describe(error)}."
            ) from None
        for shown in {"argsrepr", "kwargsrepr"} - options.keys():
            del headers[shown]  # the relay writes them
        headers.update(options.get("headers") or {})
        properties = {option: options.get(option) for option in _PROPERTIES}
        if self._replies_to_sender:
            properties["reply_to"] = options.get("reply_to") or app.thread_oid
        self._tell_tracers(name, body, route, headers, properties)
        try:
            sealed = envelope.seal(
                task_id,
                headers,
                properties,
                route if is_routed else None,
                followed=any(followers.values()),
            )
        except (TypeError, ValueError) as error:
            raise InvalidCall(f"The headers for {name} are not JSON ({describe(error)}).") from None
        return _Wrapping(queue if is_routed else None, sealed)

    def _tell_tracers(
        self,
        name: str,
        body: object,
        route: tuple[str, str],
        headers: dict[str, Any],
        properties: dict[str, Any],
    ) -> None:
        """Tracers add their headers on these signals, and only the sender has their context."""
        about = {
            "sender": name,
            "body": body,
            "exchange": route[0],
            "routing_key": route[1],
            "headers": headers,
        }
        signals.before_task_publish.send(
            declare=[], properties=properties, retry_policy={}, **about
        )
        signals.after_task_publish.send(**about)

    def _timing(self, options: Mapping[str, Any]) -> tuple[float, str | None]:
        """A delayed message waits in Postgres, not in a worker's memory."""
        countdown, eta = options.get("countdown"), options.get("eta")
        if countdown:
            if not isinstance(countdown, int | float) or not is_duration(abs(countdown)):
                raise InvalidCall(f"countdown must be a number of seconds, not {countdown!r}.")
            return max(0.0, float(countdown)), None
        if eta is None:
            return 0.0, None
        try:
            moment = datetime.fromisoformat(eta) if isinstance(eta, str) else eta
            return 0.0, maybe_make_aware(moment, self._app.timezone).astimezone(UTC).isoformat()
        except (ValueError, AttributeError, OverflowError):
            raise InvalidCall(f"eta must be a datetime, not {eta!r}.") from None

    def _canvas(self, signature: Signature) -> Timed:
        canvas = _with_fixed_ids(signature)
        timing = self._timing(
            {name: canvas["options"].pop(name, None) for name in ("countdown", "eta")}
        )
        try:
            body = dump(canvas, self._app.conf.task_serializer)
        except KombuError as error:
            raise InvalidCall(f"The canvas cannot be serialised ({describe(error)}).") from None
        return Timed(Message(canvas["task"], uuid(), None, envelope.CANVAS, body), *timing)


def _new_id() -> str:
    """A version 4 UUID. Going through `uuid.UUID` would cost a tenth of an `enqueue_many`."""
    digits = os.urandom(16).hex()
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


def _single(signature: object) -> Signature:
    if not isinstance(signature, Signature) or not isinstance(signature.get("task"), str):
        given = (
            "the task itself" if isinstance(signature, Task) else f"a {type(signature).__name__}"
        )
        raise InvalidCall(
            f"Pass a signature, such as charge.s(7) or app.signature(name, args); not {given}."
        )
    if signature.get("subtask_type"):
        raise InvalidCall(
            f"An operation is one task, not a {signature['subtask_type']}. "
            "Attach what follows with link=, or send the canvas with once.publish()."
        )
    if not signature["task"].isprintable():
        raise InvalidCall(f"{signature['task']!r} is not the name of a task.")
    return signature


def _followers(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "callbacks": maybe_list(options.get("link")),
        "errbacks": maybe_list(options.get("link_error")),
        "chain": options.get("chain"),
        "chord": options.get("chord"),
    }


def _with_fixed_ids(part: Any) -> Any:
    """A copy as plain data. Celery's own `freeze` would subscribe to the result backend."""
    if part is None:
        return None
    if not isinstance(part, Mapping):
        return [_with_fixed_ids(member) for member in part]
    copy = {**part, "options": dict(part["options"]), "kwargs": dict(part["kwargs"])}
    if part.get("subtask_type") in ("chain", "group", "chord"):
        for name in {"tasks", "header", "body"} & copy["kwargs"].keys():
            copy["kwargs"][name] = _with_fixed_ids(copy["kwargs"][name])
    else:
        copy["options"].setdefault("task_id", uuid())
    return copy
