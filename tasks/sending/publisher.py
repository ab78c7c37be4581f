"""The relay's own connection to Celery's broker."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any

import redis
from celery import uuid
from kombu import Producer
from kombu.exceptions import ChannelError, OperationalError

from ...jobs.base.text import describe
from ...jobs.errors import Unavailable
from ...jobs.outbox.broker import Destination, Packing
from ...models.outbox import Message, Outgoing, Ticket
from ..messages import envelope, failover, tickets
from ..messages.redis_client import with_timeouts
from ..messages.serialisation import KombuCodec
from ..patches.channel import forget_declarations, keep_client
from ..patches.result_backend import without_subscribing
from .packing import Packer, Publication

logger = logging.getLogger("onceproof")

_TIMEOUT = 5.0
_DECLARED_OTHERWISE = 406  # AMQP's PRECONDITION_FAILED
_OUTAGES = (
    OSError,
    OperationalError,
    redis.ConnectionError,
    redis.TimeoutError,
    redis.ReadOnlyError,
    redis.OutOfMemoryError,
)


class KombuBroker:
    def __init__(self, app: Any, codec: KombuCodec, epoch_key: str) -> None:
        self._app = app
        self._codec = codec
        self._epoch_key = epoch_key
        self._packer = Packer(app, codec)
        self._producer: Any = None
        self._foreign_queues: set[str | None] = set()
        # Kombu copies a queue to find out that it has declared it already.
        self._declared: set[str | None] = set()

    def may_pack(self, row: Outgoing) -> bool:
        return self._packer.may_pack(row)

    def publish(
        self, batch: Sequence[Outgoing], taken_at: datetime, packing: Mapping[int, Packing]
    ) -> dict[int, Destination | Exception]:
        fates: dict[int, Destination | Exception] = {}
        publications: list[Publication] = []
        for rows in self._packer.packs(batch, packing):
            try:
                if envelope.opened(rows[0].message.envelope).get("canvas"):
                    self._apply(rows[0].message)
                    fates[rows[0].id] = Destination(None, "")
                else:
                    publications.append(self._packer.publication(rows))
            except Unavailable:
                raise
            except Exception as error:
                fates.update({row.id: error for row in rows})
        # If the whole write fails, some may have gone out. A copy is harmless.
        all_went = len(publications) > 1 and self._send(publications, taken_at) is None
        for publication in publications:
            refusal = None if all_went else self._send([publication], taken_at)
            if getattr(refusal, "reply_code", None) == _DECLARED_OTHERWISE:
                # Another app's queue, whose arguments only that app and the sender know.
                self._foreign_queues.add(publication.queue)
                refusal = self._send([publication], taken_at)
            fates.update(dict.fromkeys(publication.ids, refusal or publication.destination))
        return fates

    def publish_marker(self, behind: Outgoing, taken_at: datetime) -> None:
        with self._connected() as producer:
            keeps_order = _keeps_order(producer)
        if keeps_order and (refusal := self._send([self._packer.marker(behind)], taken_at)):
            logger.error("Cannot publish a marker behind %r: %s", behind.key, describe(refusal))

    def depth(self, queue: str) -> int:
        with self._connected() as producer:
            channel = producer.connection.channel() if _is_amqp(producer) else producer.channel
            try:
                return int(channel.queue_declare(queue=queue, passive=True).message_count)
            except ChannelError:  # no such queue, which is how Redis says that it is empty
                return 0
            finally:
                if channel is not producer.channel:
                    with suppress(ChannelError):
                        channel.close()

    def epoch(self) -> str | None:
        with self._connected() as producer:
            # The broker may have lost a queue or a binding, and would then drop what we send.
            forget_declarations(producer)
            self._declared.clear()
            if producer.connection.transport.driver_type != "redis":
                producer.connection.heartbeat_check()
                return None
            # Kombu's own client would put its prefix on the key in SET, but not in GET.
            client = redis.Redis(connection_pool=producer.channel.pool)
            key = f"{producer.channel.global_keyprefix}{self._epoch_key}"
            while not isinstance(epoch := client.get(key), bytes):
                client.set(key, uuid(), nx=True)
            return epoch.decode()

    def close(self) -> None:
        producer, self._producer = self._producer, None
        self._declared.clear()
        if producer is not None:
            with suppress(Exception):
                producer.connection.collect(socket_timeout=_TIMEOUT)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        if self._producer and failover.is_left_behind(self._app, self._producer.connection):
            self.close()
        connection = self._producer.connection if self._producer else self._connection()
        try:
            if self._producer is None:
                failover.connect(self._app, connection)
                self._producer = Producer(connection, auto_declare=False)
                keep_client(self._producer.channel)
            yield self._producer
        except Exception as error:
            self.close()
            if isinstance(error, (*_OUTAGES, *connection.connection_errors)) or "MISCONF" in str(
                error
            ):
                raise Unavailable(
                    f"The broker at {connection.as_uri()} takes no messages ({describe(error)})."
                ) from None
            raise

    def _connection(self) -> Any:
        options = {
            **with_timeouts(self._app.conf.broker_transport_options, _TIMEOUT),
            "confirm_publish": True,
            "read_timeout": _TIMEOUT,
            "write_timeout": _TIMEOUT,
        }
        return self._app.connection_for_write(transport_options=options, heartbeat=0)

    def _send(self, publications: list[Publication], taken_at: datetime) -> Exception | None:
        try:
            with self._connected() as producer:
                in_one_write = getattr(producer, "batch", None) if len(publications) > 1 else None
                with in_one_write() if in_one_write else nullcontext():
                    for publication in publications:
                        ids, queue, body, options = publication
                        if _keeps_order(producer):
                            ticket = Ticket(taken_at, ids[0], publication.destination.line)
                            options["headers"][envelope.TICKET_HEADER] = tickets.written(ticket)
                        is_there = queue in self._declared or queue in self._foreign_queues
                        declare = [] if is_there else options["declare"]
                        producer.publish(body, **{**options, "declare": declare})
                        if all(getattr(it, "can_cache_declaration", False) for it in declare):
                            self._declared.add(queue)
        except Unavailable:
            raise
        except Exception as error:
            return error
        return None

    def _apply(self, message: Message) -> None:
        canvas = self._app.signature(self._codec.load(message.body))
        with self._connected() as producer, without_subscribing(self._app.backend):
            canvas.apply_async(producer=producer)


def _keeps_order(producer: Any) -> bool:
    """Elsewhere, as on SQS, a message's arrival says nothing of those before it."""
    return producer.connection.transport.driver_type in ("redis", "amqp")


def _is_amqp(producer: Any) -> bool:
    """There, a passive declaration that fails closes its channel."""
    return bool(producer.connection.transport.driver_type == "amqp")
