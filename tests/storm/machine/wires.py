"""What stands between the real code and the real servers: places to stop, and ways to break."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from unittest import mock

import psycopg
import redis

from onceproof import Unavailable
from onceproof.jobs.execution.transaction import SessionTransaction
from onceproof.jobs.liveness.leases import Leases
from onceproof.models.postgres.connections import Interrupted
from onceproof.models.postgres.sessions import PsycopgExecutor
from storm.machine.process import reach, take_detour, take_mishap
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
            " LANGUAGE sql STABLE AS $$ SELECT coalesce("
            "current_setting('standby.clock', true)::timestamptz, reads) FROM public.clock $$"
        )

    def monotonic(self):
        return self._seconds

    def sleep(self, _seconds):
        """Waiting is the machine's business."""

    def tick(self, seconds=0.001):
        self._seconds += seconds
        self._connection.execute("UPDATE clock SET reads = %s", [self.now()])

    def now(self):
        return _DAWN + timedelta(seconds=self._seconds)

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


class Standby:
    """A read-only transaction that stays open: it shows the past, and refuses writes and locks.

    A pooler can put such a server behind a connection that was the primary's when it was opened.
    """

    def __init__(self, connection, database, clock):
        self._connection, self._database, self._clock = connection, database, clock
        self.catch_up()

    def catch_up(self):
        self.close()
        self._connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1")

    def close(self):
        self._connection.rollback()

    def run(self, statement, /, **parameters):
        with self.atomic() as transaction:
            return transaction.run(statement, **parameters)

    @contextmanager
    def atomic(self):
        now = self._clock.now().isoformat()  # only its rows lag
        with self._database.explained(), self._connection.transaction():
            self._connection.execute("SELECT set_config('standby.clock', %s, true)", [now])
            yield PsycopgExecutor(self._connection, self._database.schema)


class PostgresWire:
    """Nobody stops inside a transaction: on one thread, whoever met its locks would hang."""

    def __init__(self, database, standby):
        self._database, self._standby = database, standby
        self.errors = []  # kept, because the loops survive their own

    def __getattr__(self, name):
        return getattr(self._database, name)

    def on(self, _session):
        return self

    def run(self, statement, /, **parameters):
        with self._exchange():
            return self._server().run(statement, **parameters)

    def start(self, statement, /, **parameters):
        """It takes effect at once. Only its loss, or that of its reply, shows later."""
        try:
            rows = self.run(statement, **parameters)
        except Interrupted as error:
            return mock.Mock(side_effect=error)
        return lambda: rows

    @contextmanager
    def atomic(self):
        with self._exchange(), self._server().atomic() as transaction:
            yield transaction

    def _server(self):
        return self._standby if take_detour() else self._database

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
