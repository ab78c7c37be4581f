"""Spares Redis the bookkeeping for messages that the outbox holds anyway.

Kombu copies each message that it hands out into a Redis hash, and deletes it on acknowledgement,
so that it can come back after the visibility timeout. That is a fifth of a job's cost, and the
relay sends one of ours again far sooner. One that is given back goes back from memory.
"""

from typing import Any

from kombu.transport import redis, virtual

from ..messages.envelope import is_from_outbox
from ..names import PACK_TASK


def keep_ours_in_memory(qos: Any) -> None:
    if not isinstance(qos, redis.QoS):
        return
    uncopied: dict[str, Any] = {}
    append, ack, reject, restore = qos.append, qos.ack, qos.reject, qos.restore_by_tag

    def append_in_memory(message: Any, tag: str) -> None:
        headers = message.headers or {}
        if is_from_outbox(headers) or headers.get("task") == PACK_TASK:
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
