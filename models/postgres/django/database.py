"""Onceproof's database in a Django project, whose transactions are joined without being passed."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import sqlalchemy
from django.conf import settings as django_settings
from django.core.exceptions import SynchronousOnlyOperation
from django.db import DEFAULT_DB_ALIAS, connections

from ....config.errors import SetupError
from .. import installation
from ..database import Database
from ..statement import Executor, Row, Statement
from . import address
from .executor import DjangoExecutor, is_held
from .sqlalchemy_bridge import bridge_engine

# The connection that carries a transactional task which was called inside `atomic()`.
_callers_connection: ContextVar[Any] = ContextVar("onceproof_caller", default=None)

# The guard changes these for the rest of a transaction that it takes to be its own.
_READ_SETTINGS = Statement("""
    SELECT current_setting('synchronous_commit'),
        current_setting('idle_in_transaction_session_timeout')
""")
_RESTORE_SETTINGS = Statement("""
    SELECT set_config('synchronous_commit', %(durable)s::text, true),
        set_config('idle_in_transaction_session_timeout', %(timeout)s::text, true)
""")
_IS_STANDBY = Statement("SELECT pg_is_in_recovery()")


class DjangoDatabase(Database):
    """Without `conninfo`, it is wherever Django's default database is at the time."""

    def __init__(self, conninfo: str | None, schema: str, pool_size: int) -> None:
        super().__init__(conninfo or address.default_server(), schema, pool_size)
        self._followed = None if conninfo else address.whereabouts()
        self._shared: dict[tuple[object, ...], bool] = {}
        self._has_made_room = False

    @property
    def engine(self) -> sqlalchemy.Engine:
        self._follow()
        return super().engine

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        if carrier := self._carrier():
            return DjangoExecutor(carrier, self.schema).run(statement, **parameters)
        return super().run(statement, **parameters)

    def atomic(self) -> AbstractContextManager[Executor]:  # type: ignore[override]
        carrier = self._carrier()
        return DjangoExecutor(carrier, self.schema).atomic() if carrier else super().atomic()

    def query(self, select: sqlalchemy.Executable) -> list[Row]:
        if carrier := self._carrier():
            with bridge_engine(carrier.alias, self.schema).connect() as connection:
                return [tuple(row) for row in connection.execute(select)]
        return super().query(select)

    def verify(self) -> str:
        self._follow()
        return super().verify()

    def on(self, session: object | None) -> Executor:
        self._follow()
        if session is not None:
            return super().on(session)
        self._obey_the_test_runner()
        busy = [connection for connection in _in_use() if _is_in_a_transaction(connection)]
        if ours := next(filter(self.is_shared_with, busy), None):
            return DjangoExecutor(ours, self.schema)
        if busy:
            raise SetupError(
                f"Django has a transaction open on its database {busy[0].alias!r}, which is not "
                f"Onceproof's ({self.server.address}), so the two cannot commit together. Leave "
                "database_url out to use Django's default database, or make this call after the "
                "commit, with transaction.on_commit()."
            )
        return self

    def is_shared_with(self, connection: Any) -> bool:
        if connection.vendor != "postgresql":
            return False
        self._follow()
        place = address.whereabouts(connection.alias)
        if place == self._followed:
            self.verify()
            return True
        if place not in self._shared:
            theirs = DjangoExecutor(connection, self.schema)
            is_same = installation.is_same(super(), theirs, self.schema)  # type: ignore[arg-type]
            if not is_same and theirs.run(_IS_STANDBY)[0][0]:
                return False  # for now: its next connection may reach the primary
            self._shared[place] = is_same
        return self._shared[place]

    def make_room(self) -> None:
        """For a connection of Django's that Postgres refused. Django cannot borrow one of ours."""
        self._has_made_room |= self._pools.get().close_one_idle()

    def wants_room_back(self) -> bool:
        """True once after `make_room`."""
        wanted, self._has_made_room = self._has_made_room, False
        return wanted

    def shared_connection(self) -> Any:
        """This thread's Django connection to our database, or None if Django has none."""
        if not django_settings.configured:
            return None
        candidates = (
            connection
            for connection in _default_first(connections.all())
            # Asking means connecting, so only those are asked that may well be it.
            if connection.alias == DEFAULT_DB_ALIAS
            or connection.settings_dict["NAME"] == self.server.database_name
        )
        return self._carrier() or next(filter(self.is_shared_with, candidates), None)

    @contextmanager
    def guarding(self, is_transactional: bool) -> Iterator[None]:
        """Around a guarded call.

        A transactional one that is made inside `atomic()` becomes part of it, claim and all. Any
        other commits its claim by itself, because no rollback could take its effect back.
        """
        self._obey_the_test_runner()
        held = filter(is_held, _in_use() if is_transactional else ())
        caller = next(filter(self.is_shared_with, held), None)
        executor = caller and DjangoExecutor(caller, self.schema)
        before = executor and executor.run(_READ_SETTINGS)[0]
        reset = _callers_connection.set(caller)
        try:
            yield
        finally:
            _callers_connection.reset(reset)
            if caller and executor and before and not caller.needs_rollback:
                executor.run(_RESTORE_SETTINGS, durable=before[0], timeout=before[1])

    @contextmanager
    def by_itself(self) -> Iterator[Executor]:
        with self.guarding(is_transactional=False):
            yield self

    def _carrier(self) -> Any:
        """The Django connection that stands in for our own, if one does.

        A test case never commits, so only its own connection can see what it has enqueued.
        """
        self._follow()
        if (caller := _callers_connection.get()) and caller is connections[caller.alias]:
            return caller
        if not _is_under_test():
            return None
        wrapped = (c for c in _in_use() if any(map(is_from_test_case, c.atomic_blocks)))
        return next(filter(self.is_shared_with, wrapped), None)

    def _follow(self) -> None:
        if self._followed and self._followed != (now := address.whereabouts()):
            self.point_at(address.default_server())
            self._followed, self._shared = now, {}

    def _obey_the_test_runner(self) -> None:
        """It refuses this to a test that asked for no database, which would reach the real one."""
        is_the_tests_thread = threading.current_thread() is threading.main_thread()
        if self._followed and is_the_tests_thread and _is_under_test():
            with suppress(SynchronousOnlyOperation):
                connections[DEFAULT_DB_ALIAS].ensure_connection()


def is_from_test_case(block: object) -> bool:
    """Whether Django's `TestCase` opened this `atomic()` block. Only a private name says so."""
    return getattr(block, "_from_testcase", False)


def _in_use() -> list[Any]:
    if not django_settings.configured:
        return []
    return _default_first(connections.all(initialized_only=True))


def _default_first(some: list[Any]) -> list[Any]:
    return sorted(some, key=lambda connection: bool(connection.alias != DEFAULT_DB_ALIAS))


def _is_in_a_transaction(connection: Any) -> bool:
    """One that the application has opened: a test case's is no reason to refuse anything."""
    if connection.in_atomic_block:
        return not all(map(is_from_test_case, connection.atomic_blocks))
    return is_held(connection) or not connection.settings_dict["AUTOCOMMIT"]


def _is_under_test() -> bool:
    # `setup_test_environment` gives the mail module this attribute.
    return hasattr(sys.modules.get("django.core.mail"), "outbox") and "django.test" in sys.modules
