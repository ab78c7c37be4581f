"""Celery's buffer for a sender's events while the broker is away. It never sends them itself."""

import os
from contextlib import suppress
from typing import Any

from celery.events.event import Event
from celery.utils.nodenames import anon_nodename
from celery.utils.time import utcoffset

_MOST_HELD = 1000


def hold(app: Any, kind: str, fields: dict[str, Any]) -> None:
    """The oldest gives way."""
    origin = {"hostname": anon_nodename(), "pid": os.getpid(), "utcoffset": utcoffset()}
    event = Event(kind, clock=app.clock.forward(), **origin, **fields)
    held = app.amqp._event_dispatcher._outbound_buffer
    held.append((event, kind.replace("-", ".")))
    with suppress(IndexError):  # another thread is publishing them
        while len(held) > _MOST_HELD:
            held.popleft()


def publish_held(app: Any, producer: Any) -> None:
    """In order. It raises at the first that fails, and keeps that one and the rest."""
    dispatcher = app.events.Dispatcher(enabled=False, buffer_while_offline=False)
    held = app.amqp._event_dispatcher._outbound_buffer
    while True:
        try:
            entry = held.popleft()
        except IndexError:
            return
        try:
            dispatcher._publish(entry[0], producer, entry[1])  # an older Celery's have a third part
        except BaseException:
            held.appendleft(entry)
            raise
