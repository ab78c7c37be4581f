"""What stands between the real code and the real servers: places to stop, and ways to break."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

import psycopg
import redis

from onceproof import Unavailable
from onceproof.jobs.execution.transaction import SessionTransaction
from onceproof.jobs.liveness.leases import Leases
from onceproof.models.postgres.connections import Interrupted
from storm.machine.process import reach, take_mishap
from storm.machine.timing import LEASE_TTL

REFUSED, UNACKNOWLEDGED = "refused", "unacknowledged"
# Redis counts real time, so its leases are made this much longer, and shortened as time "passes".
_SLOWDOWN = 10_000
_DAWN = datetime(2030, 1, 1, tzinfo=UTC)


class Clock:
    """Postgres's clock, Redis's expiries, and a stand-in for the `time` module."""

    def __init__(self, connection, redis_client):
        self._connection, self._redis = connection, redis_client
        self._seconds = 0.0
        self.tick()

    @staticmethod
    def install(sandbox):
        sandbox.sql("CREATE TABLE clock AS SELECT now() AS reads")
        sandbox.sql(
            "CREATE OR REPLACE FUNCTION {schema}.clock() RETURNS timestamptz"
            " LANGUAGE sql STABLE AS 'SELECT reads FROM public.clock'"
        )

    def monotonic(self):
        return self._seconds

    def sleep(self, _seconds):
        """Waiting is the machine's business."""

    def tick(self, seconds=0.001):
        self._seconds += seconds
        reads = _DAWN + timedelta(seconds=self._seconds)
        self._connection.execute("UPDATE clock SET reads = %s", [reads])

    def advance(self, seconds):
        self.tick(seconds)
        for lease in self._redis.keys():  # noqa: SIM118 - not a dict
            self._redis.pexpire(lease, self._redis.pttl(lease) - seconds * 1000 * _SLOWDOWN)


@contextmanager
def _exchange(point, refusal, interruption):
    reach(point)
    mishap = take_mishap()
    if mishap == REFUSED:
        raise refusal("the server was out of reach")
    yield
    if mishap == UNACKNOWLEDGED:
        raise interruption("the reply was lost")


class PostgresWire:
    """Nobody stops inside a transaction: on one thread, whoever met its locks would hang."""

    def __init__(self, database):
        self._database = database
        self.errors = []  # kept, because the loops survive their own

    def __getattr__(self, name):
        return getattr(self._database, name)

    def on(self, _session):
        return self

    def run(self, statement, /, **parameters):
        with self._exchange():
            return self._database.run(statement, **parameters)

    @contextmanager
    def atomic(self):
        with self._exchange(), self._database.atomic() as transaction:
            yield transaction

    @contextmanager
    def _exchange(self):
        try:
            with _exchange("statement", Unavailable, Interrupted):
                yield
        except psycopg.Error as error:
            self.errors.append(error)
            raise


class BreakableTransaction(SessionTransaction):
    def commit(self):
        mishap = take_mishap()
        if mishap != REFUSED:
            super().commit()
        if mishap:
            self._driver.close()
            raise psycopg.OperationalError("the connection broke at the commit")


class WiredLeases(Leases):
    def __init__(self, client):
        super().__init__(lambda: client, "machine", LEASE_TTL * _SLOWDOWN, lambda: 1)
        self.ttl = LEASE_TTL
        self.is_down = False

    def _ask(self, *command):
        with self.exchange(Unavailable):
            return super()._ask(*command)

    def _ask_quickly(self, command):
        with self.exchange(redis.ConnectionError):
            return super()._ask_quickly(command)

    @contextmanager
    def exchange(self, error):
        with _exchange("command", error, error):
            if self.is_down:
                raise error("Redis is down")
            yield


class Queue:
    """The relay's `Broker`. Its messages are letters: one or more that travel together."""

    def __init__(self, leases, into_letters):
        self.letters = []
        self._exchange = partial(leases.exchange, Unavailable)
        self._into_letters = into_letters
        self._losses = 0

    def publish(self, batch):
        with self._exchange():
            self.letters.extend(self._into_letters(batch))
        return {row.id: "celery" for row in batch}

    def largest_pack(self):
        return 1

    def depth(self, _queue):
        with self._exchange():
            return len(self.letters)

    def epoch(self):
        with self._exchange():
            return str(self._losses)

    def lose_all(self):
        self.letters.clear()
        self._losses += 1
