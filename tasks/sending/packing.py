"""Turns outbox rows into Celery messages. No I/O happens here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from celery import uuid
from celery.utils.nodenames import anon_nodename
from kombu.common import Broadcast

from ...jobs.outbox.broker import Destination, Packing
from ...models.outbox import Message, Outgoing
from ..messages import envelope, routes
from ..messages.headers import headers_of, usual_headers
from ..messages.options import for_kombu
from ..messages.packs import QUEUE_HEADER
from ..messages.serialisation import NO_FOLLOWERS, KombuCodec, dump
from ..names import MARKER_TASK, PACK_TASK
from ..patches.tasks import default_options

_LARGEST_PACK = 2**20
# Celery looks at these just before a message goes to the pool, which is too soon for a member.
_TRAVEL_ALONE = frozenset({"expires", "stamps"})


class Publication(NamedTuple):
    """One Celery message, and the rows that it stands for."""

    ids: list[int]
    queue: str | None
    body: str | bytes
    options: dict[str, Any]

    @property
    def destination(self) -> Destination:
        """Its line is written as the SQL function `line_of` writes it."""
        options = self.options
        place = self.queue or f"{options['exchange']}/{options['routing_key']}"
        return Destination(self.queue, f"{place[:255]} {options.get('priority') or 0}")


class Packer:
    def __init__(self, app: Any, codec: KombuCodec) -> None:
        self._app = app
        self._codec = codec
        self._origin = anon_nodename()
        self._usual_properties = {
            "reply_to": "",
            "delivery_mode": app.conf.task_default_delivery_mode,
            "compression": app.conf.task_compression,
        }

    def may_pack(self, row: Outgoing) -> bool:
        is_routed = row.message.queue is not None or routes.are_static(self._app)
        return is_routed and _what_a_pack_shares(row.message.envelope) is not None

    def packs(
        self, batch: Sequence[Outgoing], packing: Mapping[int, Packing]
    ) -> list[list[Outgoing]]:
        """The rows in their order, with those that may share a message put together."""
        packs: list[list[Outgoing]] = []
        filling: dict[object, list[Outgoing]] = {}
        sizes: dict[object, int] = {}
        keys = set()
        for row in batch:
            leave, message = packing.get(row.id), row.message
            # Two messages for one key never share one: each needs an answer of its own.
            if leave is None or row.key in keys or not self.may_pack(row):
                packs.append([row])
                continue
            kind = message.task, message.queue, leave, _what_a_pack_shares(message.envelope)
            size = len(message.body.text) + len(message.envelope)
            if len(filling.get(kind, ())) in (0, leave.most) or sizes[kind] + size > _LARGEST_PACK:
                filling[kind], sizes[kind] = [], 0
                packs.append(filling[kind])
            filling[kind].append(row)
            sizes[kind] += size
            keys.add(row.key)
        return packs

    def publication(self, rows: list[Outgoing]) -> Publication:
        return self._single(rows[0]) if len(rows) == 1 else self._packed(rows)

    def marker(self, behind: Outgoing) -> Publication:
        stored = envelope.opened(behind.message.envelope)
        body = dump(([], {}, NO_FOLLOWERS), self._app.conf.task_serializer)
        headers = {**usual_headers(MARKER_TASK, uuid(), self._origin), "ignore_result": True}
        return self._publication([behind], body.unpack(), headers, stored)

    def _single(self, row: Outgoing) -> Publication:
        message = row.message
        headers = headers_of(self._app, row.key, message, self._origin)
        stored = envelope.opened(message.envelope)
        return self._publication([row], message.body.unpack(), headers, stored)

    def _packed(self, rows: list[Outgoing]) -> Publication:
        task = rows[0].message.task
        members = [
            (row.key, row.message.task_id, row.message.envelope, *row.message.body) for row in rows
        ]
        headers = {
            **usual_headers(PACK_TASK, uuid(), self._origin),
            "argsrepr": f"({task!r}, {len(rows)} operations)",
            "kwargsrepr": "{}",
        }
        body = dump(([task, members], {}, NO_FOLLOWERS), self._app.conf.task_serializer)
        stored = envelope.opened(rows[0].message.envelope)
        publication = self._publication(rows, body.unpack(), headers, stored)
        headers[QUEUE_HEADER] = publication.queue
        return publication

    def _publication(
        self,
        rows: list[Outgoing],
        body: tuple[str | bytes, str, str],
        headers: dict[str, Any],
        stored: Mapping[str, Any],
    ) -> Publication:
        message = rows[0].message
        queue, route, properties = message.queue, stored.get("route"), stored.get("properties", {})
        if route is None:
            queue, route, routed = self._route(message)
            properties = {**routed, **properties}
        declared = self._declared(queue)
        options = {
            "content_type": body[1],
            "content_encoding": body[2],
            "headers": headers,
            "exchange": route[0],
            "routing_key": route[1],
            "declare": [declared] if declared else [],
            "correlation_id": headers["id"],
            **self._usual_properties,
            **properties,
        }
        if not rows[0].first_time:  # SQS would drop a retry, as a copy of the first message
            options.pop("MessageDeduplicationId", None)
        return Publication([row.id for row in rows], queue, body[0], options)

    def _route(self, message: Message) -> tuple[str | None, tuple[str, str], dict[str, Any]]:
        """For a sender that had neither the task's code nor a route for it."""
        task = self._app.tasks.get(message.task)
        options = default_options(task) if task else {}
        if message.queue:
            options["queue"] = message.queue
        args, kwargs = (
            ([], {}) if routes.are_static(self._app) else self._codec.load_arguments(message.body)
        )
        routed = self._app.amqp.router.route(options, message.task, args, kwargs, task)
        return *routes.destination(self._app, routed), for_kombu(routed)

    def _declared(self, queue: str | None) -> Any:
        with suppress(KeyError):  # the app creates no missing queues, and this one is not its own
            declared = self._app.amqp.queues[queue] if queue else None
            # Each worker has its own queue behind a broadcast.
            return declared.exchange if isinstance(declared, Broadcast) else declared
        return None


@lru_cache(maxsize=256)
def _what_a_pack_shares(sealed: str) -> str | None:
    """None for a message that must travel alone."""
    try:
        stored = envelope.opened(sealed)
        headers = stored.get("headers", {})
        if not _TRAVEL_ALONE.isdisjoint(headers):
            return None
        properties = {**stored.get("properties", {}), "reply_to": None}  # each keeps its own
        return repr((stored.get("route"), properties, headers.get("timelimit")))
    except Exception:  # publishing it says what is wrong
        return None
