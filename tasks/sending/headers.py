"""The route and headers that Celery would give a call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from celery.app.task import Task

from ...jobs.base import tracing
from ...jobs.base.text import describe
from ...jobs.errors import InvalidCall
from ..messages import envelope, routes
from ..messages.options import LARGEST_HEADERS, check, for_kombu, headers_too_large
from ..messages.serialisation import TYPE_MARKER
from ..patches.tasks import default_options
from .notices import Notice, is_heard, replies_to_sender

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
    "replaced_task_nesting",
)
_ROUTING_OPTIONS = ("queue", "exchange", "routing_key", "router", "route_name")


class Address(NamedTuple):
    queue: str | None
    envelope: str
    notice: Notice | None = None  # only if anyone is listening


class Addresser:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._by_router: dict[object, dict[str, Address]] = {}
        self._replies_to_sender = replies_to_sender(app)

    def reusable(self) -> dict[str, Address] | None:
        """A place to keep addresses by task, unless each call needs its own at this moment."""
        if (
            is_heard(self._app)
            or self._replies_to_sender
            or not routes.are_static(self._app)
            or self._app.current_worker_task is not None
        ):
            return None
        if tracing.is_on():  # the calls of one batch are in one span
            return {}
        return self._by_router.setdefault(self._app.amqp.router, {})

    def address(
        self,
        name: str,
        task: Any,
        task_id: str,
        body: tuple[Any, Any, Any],
        given: Mapping[str, Any],
        *,
        tells_tracers: bool,
    ) -> Address:
        """What `apply_async` works out, without touching the broker or the result backend."""
        app = self._app
        args, kwargs, followers = body
        defaults = {**default_options(task), "ignore_result": task.ignore_result} if task else {}
        options = {**{k: v for k, v in defaults.items() if v is not None}, **given}
        if parent := app.current_worker_task:
            options.setdefault("root_id", parent.request.root_id or parent.request.id)
            options.setdefault("parent_id", parent.request.id)
            if app.conf.task_inherit_parent_priority:
                options.setdefault("priority", (parent.request.delivery_info or {}).get("priority"))
        is_routed = (
            task is not None
            or app.amqp.router.lookup_route(name, args, kwargs, options)
            or any(options.get(option) for option in _ROUTING_OPTIONS)
        )
        try:
            router = options.get("router") or app.amqp.router
            options = router.route(options, options.get("route_name") or name, args, kwargs, task)
            check(options)  # with what the task and the router have added
            queue, route = routes.destination(app, options)
            chosen = (*_HEADER_OPTIONS, *(options.get("stamped_headers") or ()))
            headers = app.amqp.as_task_v2(
                task_id,
                name,
                shadow=options.get("shadow") or (task and task.shadow_name(args, kwargs, options)),
                **{"ignore_result": None, **{o: options[o] for o in chosen if o in options}},
            ).headers
        except InvalidCall:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidCall(
                f"The options for {name} cannot be used: {describe(error)}."
            ) from None
        for shown in {"argsrepr", "kwargsrepr"} - options.keys():
            del headers[shown]  # the relay writes them
        headers.update(options.get("headers") or {})
        properties = for_kombu(options)
        if self._replies_to_sender:
            properties["reply_to"] = options.get("reply_to") or app.thread_oid
        notice = None
        if is_heard(app):
            notice = Notice.of(app, task, body, queue, route, headers, options)
            if tells_tracers:
                notice.before_publish(headers, properties)
        try:
            sealed = envelope.seal(
                task_id,
                traced(app, headers),
                properties,
                route if is_routed else None,
                followed=any(followers.values()),
            )
            if TYPE_MARKER in sealed:
                envelope.opened(sealed)
        except Exception as error:  # the application's own types bring their own errors
            raise InvalidCall(
                f"The headers or options for {name} are not JSON ({describe(error)})."
            ) from None
        if len(sealed) > LARGEST_HEADERS:
            raise headers_too_large()
        return Address(queue if is_routed else None, sealed, notice)


def traced(app: Any, headers: Any) -> Any:
    """A follower is sent after its task's span has ended, and comes under that task's sender."""
    if not tracing.is_on():
        return headers
    sender = app.current_worker_task
    return tracing.with_context(headers, sender.request.headers if sender else None)


def depends_only_on_name(task: Any, options: Mapping[str, Any]) -> bool:
    return not options and (
        task is None or (task.expires is None and type(task).shadow_name is Task.shadow_name)
    )
