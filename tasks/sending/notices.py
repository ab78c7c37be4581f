"""What Celery does around a publish: signals, the task-sent event, and a queue for the reply."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery import signals
from celery.utils.saferepr import saferepr
from kombu import pools

from ...jobs.base.masking import masked_repr
from ...jobs.base.text import describe
from ..messages import secret_parameters
from ..messages.redis_client import with_timeouts
from ..patches import events

logger = logging.getLogger("onceproof")

_TIMEOUT = 1.0
_PAUSE = 5.0
_IN_THE_EVENT = ("root_id", "parent_id", "retries", "eta", "expires")
# Transport options that tell one broker from another at the same address.
_PART_OF_THE_ADDRESS = ("global_keyprefix", "master_name", "queue_name_prefix", "region")


def is_heard(app: Any) -> bool:
    return bool(
        signals.before_task_publish.receivers
        or signals.after_task_publish.receivers
        or signals.task_sent.receivers
        or app.conf.task_send_sent_event
    )


def replies_to_sender(app: Any) -> bool:
    return str(app.backend_cls or app.conf.result_backend).startswith("rpc")


class Notice(NamedTuple):
    """One message, as Celery shows it to those who listen."""

    body: tuple[Any, Any, Any]
    queue: str | None
    route: tuple[str, str]
    headers: dict[str, Any]

    @classmethod
    def of(
        cls,
        app: Any,
        task: Any,
        body: tuple[Any, Any, Any],
        queue: str | None,
        route: tuple[str, str],
        headers: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> "Notice":
        amqp, eta = app.amqp, options.get("eta")
        if options.get("countdown"):
            eta = app.now() + timedelta(seconds=options["countdown"])
        args = saferepr(tuple(body[0]), amqp.argsrepr_maxsize)
        shown = {
            "argsrepr": masked_repr(args, secret_parameters.positions(task)),
            "kwargsrepr": masked_repr(saferepr(body[1], amqp.kwargsrepr_maxsize)),
            **headers,
            "eta": eta.isoformat() if isinstance(eta, datetime) else eta,
        }
        return cls(body, queue, route, shown)

    def before_publish(self, headers: dict[str, Any], properties: dict[str, Any]) -> None:
        """Tracers add their headers now, and only the sender has their context."""
        left_to_the_relay = {
            name: self.headers[name] for name in {"argsrepr", "kwargsrepr"} - headers.keys()
        }
        task_id = self.headers["id"]
        properties.setdefault("correlation_id", task_id)
        signals.before_task_publish.send(
            declare=[], properties=properties, retry_policy={}, **self._about()
        )
        if properties.get("correlation_id") == task_id:
            del properties["correlation_id"]
        headers.clear()
        headers.update(
            (name, value)
            for name, value in self.headers.items()
            if name not in left_to_the_relay or value != left_to_the_relay[name]
        )

    def after_publish(self) -> None:
        headers = self.headers
        signals.after_task_publish.send(**self._about())
        signals.task_sent.send(
            sender=headers["task"],
            task_id=headers["id"],
            task=headers["task"],
            args=self.body[0],
            kwargs=self.body[1],
            eta=headers.get("eta"),
            taskset=headers.get("group"),
        )

    def event(self) -> dict[str, Any]:
        headers = self.headers
        return {
            "uuid": headers["id"],
            "name": headers["task"],
            "args": headers.get("argsrepr"),
            "kwargs": headers.get("kwargsrepr"),
            "queue": self.queue,
            "exchange": self.route[0],
            "routing_key": self.route[1],
            **{name: headers.get(name) for name in _IN_THE_EVENT},
        }

    def _about(self) -> dict[str, Any]:
        return {
            "sender": self.headers["task"],
            "body": self.body,
            "exchange": self.route[0],
            "routing_key": self.route[1],
            "headers": self.headers,
        }


class Notices:
    """The sender's only uses of the broker. A call is sent whether or not they succeed."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._replies_to_sender = replies_to_sender(app)
        self._paused_until = 0.0

    def is_apps_broker(self, connection: Any) -> bool:
        return _address(connection) == _address(self._app.pool.connection)

    def expect_replies(self, task_ids: Sequence[str]) -> None:
        """The reply queue must exist before a worker can answer. All of a thread's share one."""
        if task_ids and self._replies_to_sender and self._may_try:
            with self._despite_an_outage(), self._producer() as producer:
                self._app.backend.on_task_call(producer, task_ids[0])

    def sent(self, notice: Notice, producer: Any = None) -> None:
        """An event that the broker does not take goes out before the next one that it does."""
        notice.after_publish()
        if not self._app.conf.task_send_sent_event:
            return
        events.hold(self._app, "task-sent", notice.event())
        if self._may_try:
            is_usable = producer is not None and producer.connection.connected
            chosen = nullcontext(producer) if is_usable else self._producer()
            with self._despite_an_outage(), chosen as publisher:
                events.publish_held(self._app, publisher)

    @property
    def _may_try(self) -> bool:
        return time.monotonic() >= self._paused_until

    @contextmanager
    def _producer(self) -> Iterator[Any]:
        """The app's own pool would wait for a frozen broker without end."""
        options = with_timeouts(self._app.conf.broker_transport_options, _TIMEOUT)
        broker = self._app.connection_for_write(transport_options=options, connect_timeout=_TIMEOUT)
        with pools.producers[broker].acquire(block=True, timeout=_TIMEOUT) as producer:
            try:
                producer.connection.ensure_connection(max_retries=0)
                yield producer
            except BaseException:
                producer.connection.collect(socket_timeout=_TIMEOUT)
                producer.revive(producer.connection)
                raise

    @contextmanager
    def _despite_an_outage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each transport has its own
            self._paused_until = time.monotonic() + _PAUSE
            logger.warning(
                "The broker takes no events or reply queues (%s). Calls are recorded all the same.",
                describe(error),
            )


def _address(connection: Any) -> tuple[object, ...]:
    """A connection with several URLs is at any one of them, and has the same list."""
    if len(connection.alt) > 1:
        place: tuple[object, ...] = tuple(sorted(connection.alt))
    else:
        info = connection.info()
        place = tuple(info[part] for part in ("transport", "hostname", "port", "virtual_host"))
    return *place, *map((connection.transport_options or {}).get, _PART_OF_THE_ADDRESS)
