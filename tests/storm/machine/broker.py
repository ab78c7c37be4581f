"""The broker: one queue, with priorities, which other senders may keep busy."""

from functools import partial
from typing import NamedTuple

from onceproof import Unavailable
from onceproof.models.outbox import Held, Message, Ticket

QUEUE = "celery"


class Call(NamedTuple):
    key: str
    message: Message
    is_recorded: bool  # it came from the outbox


class Letter(list):
    """One Celery message: the calls that travel together. A marker has none."""

    def __init__(self, calls, ticket=None, priority=0):
        super().__init__(calls)
        self.ticket, self.priority = ticket, priority

    __eq__, __hash__ = object.__eq__, object.__hash__  # two sendings of one call are two letters

    @property
    def held(self):
        recorded = [call for call in self if call.is_recorded]
        return [Held(call.key, call.message.task_id, self.ticket.taken_at) for call in recorded]


class Queue:
    """The relay's `Broker`."""

    def __init__(self, leases, packer, on_publish):
        self.letters = []
        self.others = 0  # other senders' messages: one more comes for each that leaves
        self._exchange = partial(leases.exchange, Unavailable)
        self._packer, self._on_publish = packer, on_publish
        self._losses = 0

    def may_pack(self, row):
        return self._packer.may_pack(row)

    def publish(self, batch, taken_at, packing):
        fates = {}
        with self._exchange():
            for rows in self._packer.packs(batch, packing):
                publication = self._packer.publication(rows)
                calls = [Call(row.key, row.message, is_recorded=True) for row in rows]
                self._send(calls, publication, taken_at)
                fates |= dict.fromkeys(publication.ids, publication.destination)
        return fates

    def publish_marker(self, behind, taken_at):
        with self._exchange():
            self._send([], self._packer.marker(behind), taken_at)

    def depth(self, _queue):
        with self._exchange():
            return len(self.letters) + self.others

    def epoch(self):
        with self._exchange():
            return str(self._losses)

    def close(self):
        pass

    def put(self, letter):
        """As on Redis, a lower number comes out sooner."""
        self.letters.append(letter)
        self.letters.sort(key=lambda each: each.priority)

    def lose_all(self):
        self.letters.clear()
        self._losses += 1

    def _send(self, calls, publication, taken_at):
        ticket = Ticket(taken_at, publication.ids[0], publication.destination.line)
        letter = Letter(calls, ticket, publication.options.get("priority") or 0)
        self._on_publish(letter)
        self.put(letter)
