"""Kombu's channels: how they acknowledge, give back, declare and disconnect."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from kombu.transport import redis, virtual

from ...jobs.base.text import describe

logger = logging.getLogger("onceproof")

IsInOutbox = Callable[[Mapping[str, Any]], bool]  # by a message's headers


def keep_client(channel: Any) -> None:
    """Kombu makes a Redis client for each message. This is for a channel that no error outlives."""
    if hasattr(channel, "_create_client"):
        channel._create_client = cache(channel._create_client)


def forget_declarations(producer: Any) -> None:
    producer.connection.declared_entities.clear()
    if producer.connection.transport.driver_type == "redis":
        producer.channel.state.clear()


def acknowledge_now(request: Any) -> bool:
    """Without waiting for the consumer's loop. False if that is too late, or under way already."""
    channel = request.message.channel
    if request.acknowledged:
        return False
    if getattr(channel, "closed", False) or not getattr(channel, "is_open", True):
        return False
    try:
        request.message.ack()
    except Exception:
        return False
    request.acknowledged = True
    return True


def adapt(channel: Any, is_in_outbox: IsInOutbox) -> None:
    """With late acknowledgement, a message can outlive its connection, or be refused by Redis.

    Kombu would then end the worker, or count the message against its prefetch limit for ever.
    """
    if isinstance(channel, virtual.Channel) and "basic_ack" not in vars(channel):
        _keep_in_memory(channel.qos, is_in_outbox)
        channel.basic_ack = partial(_settle_or_forget, channel.qos, channel.basic_ack)
        channel.basic_reject = partial(_settle_or_forget, channel.qos, channel.basic_reject)
        channel.qos.restore_unacked = partial(_restore_or_forget, channel.qos.restore_unacked)


@cache
def unwatch_before_closing() -> None:
    """Kombu closes a Redis socket first, and then it is too late to take it out of epoll.

    While a pool process has a copy, epoll reports it for ever, under a number that another socket
    may get. The worker then spins, or waits for a reply that it never asked for.
    """
    theirs = redis.MultiChannelPoller._register

    def register(cycle: Any, channel: Any, client: Any, kind: str) -> None:
        theirs(cycle, channel, client, kind)
        connection = client.connection
        disconnect = partial(type(connection).disconnect, connection)
        connection.disconnect = partial(_unwatch, os.getpid(), cycle, connection, disconnect)

    redis.MultiChannelPoller._register = register


def _unwatch(
    pid: int, cycle: Any, connection: Any, then: Callable[..., None], *args: Any, **options: Any
) -> None:
    if connection._sock is not None and os.getpid() == pid:  # a fork shares the worker's epoll
        with suppress(OSError, KeyError, ValueError):
            cycle.poller.unregister(connection._sock)
    then(*args, **options)


def _settle_or_forget(qos: Any, settle: Callable[..., None], tag: str, **options: Any) -> None:
    try:
        settle(tag, **options)
    except Exception as error:
        logger.warning("The broker may deliver a message again: %s", describe(error))
        virtual.QoS.ack(qos, tag)  # only in this process


def _restore_or_forget(restore: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return restore(*args, **options)
    except Exception as error:
        logger.warning("Unfinished messages did not go back to the broker: %s", describe(error))
        return []


def _keep_in_memory(qos: Any, is_in_outbox: IsInOutbox) -> None:
    """Spares Redis the bookkeeping for messages that the outbox holds anyway.

    Kombu copies each message that it hands out into a Redis hash, so that it can come back after
    the visibility timeout. That is a fifth of a job's cost, and the relay sends one of ours again
    far sooner. One that is given back goes back from memory.
    """
    if not isinstance(qos, redis.QoS):
        return
    uncopied: dict[str, Any] = {}
    append, ack, reject, restore = qos.append, qos.ack, qos.reject, qos.restore_by_tag

    def append_in_memory(message: Any, tag: str) -> None:
        if is_in_outbox(message.headers or {}):
            uncopied[tag] = message
            virtual.QoS.append(qos, message, tag)
        else:
            append(message, tag)

    def ack_in_memory(tag: str) -> None:
        if uncopied.pop(tag, None) is None:
            ack(tag)
        else:
            virtual.QoS.ack(qos, tag)

    def reject_in_memory(tag: str, requeue: bool = False) -> None:
        if tag in uncopied and not requeue:
            ack_in_memory(tag)
        else:
            reject(tag, requeue=requeue)

    def restore_from_memory(tag: str, client: Any = None, leftmost: bool = False) -> None:
        if (message := uncopied.pop(tag, None)) is None:
            restore(tag, client=client, leftmost=leftmost)
            return
        route = message.delivery_info["exchange"], message.delivery_info["routing_key"]
        with qos.pipe_or_acquire(client=client) as pipe:
            qos.channel._do_restore_message(message._raw, *route, pipe, leftmost)
            pipe.execute()

    qos.append, qos.ack, qos.reject = append_in_memory, ack_in_memory, reject_in_memory
    qos.restore_by_tag = restore_from_memory
