"""Turns outbox rows into Celery messages. No I/O happens here."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from celery import uuid
from celery.utils.nodenames import anon_nodename
from kombu.common import Broadcast

from ...jobs.base.masking import masked_repr
from ...jobs.outbox.broker import Destination
from ...models.outbox import Message, Outgoing
from ..messages import envelope, routes, secret_parameters
from ..messages.options import for_kombu
from ..messages.packs import Member
from ..messages.serialisation import NO_FOLLOWERS, KombuCodec, dump
from ..names import MARKER_TASK, PACK_TASK
from ..patches.tasks import default_options
from ..task import definition_named

_LARGEST_PACK = 2**20
_TRAVEL_ALONE = frozenset({"expires", "stamps", envelope.SLOT_HEADER})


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

    def packs(self, batch: Sequence[Outgoing]) -> list[list[Outgoing]]:
        """The rows in their order, with those that may share a message put together."""
        packs: list[list[Outgoing]] = []
        filling: dict[object, list[Outgoing]] = {}
        packed_keys = set()
        for row in batch:
            # Two messages for one key never share one: each needs an answer of its own.
            most, kind = (1, None) if row.key in packed_keys else self._packing(row)
            if kind not in filling or len(filling[kind]) >= most:
                filling[kind] = []
                packs.append(filling[kind])
            filling[kind].append(row)
            packed_keys.add(row.key)
        return packs

    def _packing(self, row: Outgoing) -> tuple[int, object]:
        """How many may share this row's message, and what they must have in common."""
        definition = definition_named(self._app, row.message.task)
        # One that is sent again goes alone, in case it was what killed its pack.
        if definition is None or definition.batch == 1 or row.key is None or not row.first_time:
            return 1, None
        if not (row.message.queue or routes.are_static(self._app)):
            return 1, None
        shared = _what_a_pack_shares(row.message.envelope)
        if shared is None:
            return 1, None
        most = min(definition.batch, _LARGEST_PACK // (len(row.message.body.text) + 1))
        return most, (row.message.task, row.message.queue, shared)

    def publication(self, rows: list[Outgoing]) -> Publication:
        return self._single(rows[0]) if len(rows) == 1 else self._packed(rows)

    def marker(self, behind: Outgoing) -> Publication:
        stored = envelope.opened(behind.message.envelope)
        body = dump(([], {}, NO_FOLLOWERS), self._app.conf.task_serializer)
        headers = {**self._headers(MARKER_TASK, uuid()), "ignore_result": True}
        return self._publication([behind], body.unpack(), headers, stored)

    def _single(self, row: Outgoing) -> Publication:
        message = row.message
        stored = envelope.opened(message.envelope)
        headers = {**self._headers(message.task, message.task_id), **stored.get("headers", {})}
        if "argsrepr" not in headers or "kwargsrepr" not in headers:
            headers = {**self._shown(message), **headers}
        if row.key is not None:
            headers[envelope.KEY_HEADER] = row.key
            headers[envelope.RECORDED_HEADER] = message.task_id
        return self._publication([row], message.body.unpack(), headers, stored)

    def _packed(self, rows: list[Outgoing]) -> Publication:
        task = rows[0].message.task
        stored = envelope.opened(rows[0].message.envelope)
        members = [list(_member_of(row)) for row in rows]
        limits = stored.get("headers", {}).get("timelimit") or [None, None]
        headers = {
            **self._headers(PACK_TASK, uuid()),
            "argsrepr": f"({task!r}, {len(rows)} operations)",
            "kwargsrepr": repr({"keys": [row.key for row in rows]}),
            "ignore_result": True,
            "timelimit": [limit and limit * len(rows) for limit in limits],
        }
        body = dump(([task, members], {}, NO_FOLLOWERS), self._app.conf.task_serializer)
        return self._publication(rows, body.unpack(), headers, stored)

    def _headers(self, task: str, task_id: str) -> dict[str, Any]:
        return {
            **envelope.DEFAULT_HEADERS,
            "task": task,
            "id": task_id,
            "root_id": task_id,
            "origin": self._origin,
        }

    def _shown(self, message: Message) -> dict[str, str]:
        """What logs and Flower show of the arguments."""
        if message.body.content_type != "application/json":
            return {"argsrepr": "(...)", "kwargsrepr": "{...}"}
        args, kwargs, _ = json.loads(message.body.text)
        amqp = self._app.amqp
        # Without the task's code none is known, and the worker masks them.
        positions = secret_parameters.positions(self._app.tasks.get(message.task))
        return {
            "argsrepr": masked_repr(_cut(repr(tuple(args)), amqp.argsrepr_maxsize), positions),
            "kwargsrepr": masked_repr(_cut(repr(kwargs), amqp.kwargsrepr_maxsize)),
        }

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
        if stored.get("followed") or not _TRAVEL_ALONE.isdisjoint(headers):
            return None
        return repr((stored.get("route"), stored.get("properties"), headers.get("timelimit")))
    except Exception:  # publishing it says what is wrong
        return None


def _member_of(row: Outgoing) -> Member:
    assert row.key is not None
    return Member(row.key, row.message.task_id, row.message.envelope, *row.message.body)


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."
