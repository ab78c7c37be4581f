"""A worker's main process: it prefetches, gives letters to its pool, and says what it holds."""

from onceproof.jobs.outbox.holder import Holder
from onceproof.models.liveness import served_queues
from storm.machine.broker import QUEUE
from storm.machine.timing import LEASE_TTL


class Node:
    def __init__(self, name, database, queue):
        self.reserve = []  # letters that it has prefetched
        self.rejected = []  # letters that it keeps until Postgres is back
        self.pool = []
        self.reporter = None  # the process of a report that is under way
        self._name, self._database, self._queue = name, database, queue
        self._holder = Holder(database, name, LEASE_TTL, self._held)

    def note_arrival(self, letter):
        if letter.ticket:
            self._holder.note_arrival(letter.ticket)

    def prefetch(self, letter):
        self.note_arrival(letter)
        if letter:
            self.reserve.append(letter)

    def report(self):
        while self.rejected:
            self._give_back(self.rejected[0])
            del self.rejected[0]
        self._holder.run_once()
        served_queues.announce(self._database, self._name, {QUEUE})

    def stop(self):
        """A warm stop. What has begun goes on."""
        for letter in self.reserve + self.rejected:
            self._give_back(letter)
        self._holder.leave()

    def _give_back(self, letter):
        self._holder.hand_back(letter.held)
        if not letter.held:
            self._queue.put(letter)

    def _held(self):
        self.pool = [process for process in self.pool if not process.dead]
        letters = [*self.reserve, *self.rejected, *(process.letter for process in self.pool)]
        return [held for letter in letters for held in letter.held]
