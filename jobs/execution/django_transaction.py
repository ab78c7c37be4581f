"""A transactional body in a Django project: the ORM's writes commit with the receipt."""

import logging
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from django.conf import settings as django_settings
from django.db import Error, connections, transaction

from ...models.postgres.connections import is_read_only
from ...models.postgres.django.database import DjangoDatabase
from ...models.postgres.django.executor import DjangoExecutor, is_held, with_sqlstate
from ...models.postgres.django.sqlalchemy_bridge import bridge_engine
from ...models.postgres.statement import Executor
from ..base.text import describe
from ..errors import SetupError, Unavailable
from .transaction import BodyTransaction, SessionTransaction, end_session, new_session

logger = logging.getLogger("onceproof")

_HARMLESS = re.compile(
    r"(?>(\s|\(|/\*.*?\*/|--[^\n]*\n)*)"
    r"(SELECT|SHOW|SET|BEGIN|SAVEPOINT|RELEASE|ROLLBACK|PRAGMA"
    r"|WITH(?!.*\b(INSERT|UPDATE|DELETE|MERGE)\b))\b",
    re.IGNORECASE | re.DOTALL,
)


def begin(database: DjangoDatabase) -> BodyTransaction:
    try:
        shared = database.shared_connection()
        inner = DjangoTransaction(shared, database) if shared else SessionTransaction(database)
    except Error as error:
        for connection in connections.all(initialized_only=True):
            connection.close_if_unusable_or_obsolete()
        database.make_room()
        raise Unavailable(f"Django cannot reach its database ({describe(error)}).") from None
    return _Fenced(inner, shared)


class DjangoTransaction:
    def __init__(self, connection: Any, database: DjangoDatabase) -> None:
        self._connection = connection
        self._database = database
        self._schema = database.schema
        self._session: Any = None
        self._bridge: Any = None
        self._is_outermost = not is_held(connection)
        if self._is_outermost:
            _insist_on_writable(connection)
        self._block = ExitStack()
        self._block.enter_context(transaction.atomic(using=connection.alias))
        self._is_open = True
        self._driver = connection.connection
        self._has_committed = False
        if self._is_outermost:
            connection.on_commit(self._note_commit)

    def session(self) -> Any:
        if self._session is None:
            self._bridge = bridge_engine(self._connection.alias, self._schema).connect().begin()
            self._session = new_session(self._bridge.connection)
        return self._session

    def share_with_loop(self) -> bool:
        _refuse_a_coroutine()

    def finish_body(self) -> Executor:
        if self._session is not None:
            end_session(self._session, self._bridge)
        return DjangoExecutor(self._connection, self._schema)

    def commit(self) -> None:
        self._is_open = False
        try:
            with with_sqlstate():
                self._block.close()
        except Exception:
            if not self._has_committed:
                raise
            logger.exception("An on_commit callback raised. Its operation has succeeded.")
        if self._is_outermost and not self._connection.get_autocommit():
            self._connection.commit()  # AUTOCOMMIT is off, so the block was only a savepoint

    def close(self) -> bool:
        connection = self._connection
        if self._session is not None:
            with suppress(Exception):
                self._session.reset()
            with suppress(Exception):
                self._bridge.connection.close()
        with suppress(Exception):
            if self._is_open:
                connection.set_rollback(True)
                self._block.close()
        is_intact = not self._driver.closed
        if self._is_outermost:
            with suppress(Exception):
                is_intact = is_intact and not is_read_only(self._driver)
            with suppress(Exception):
                if not is_intact:
                    _discard(connection)
                elif self._database.wants_room_back():
                    connection.close()
        return is_intact

    def _note_commit(self) -> None:
        self._has_committed = True


def _insist_on_writable(connection: Any) -> None:
    connection.close_if_health_check_failed()
    connection.ensure_connection()
    with connection.wrap_database_errors:
        if not is_read_only(connection.connection):
            return
    _discard(connection)
    raise Unavailable(
        "Django's connection leads to a standby, or is read-only. "
        "Bring the writable primary back, or point DATABASES at it."
    )


def _discard(connection: Any) -> None:
    if connection.connection is not None:
        connection.connection.close()  # or Django's pool would hand it out again
    connection.close()


class _Fenced:
    """Refuses the body's writes to Django's other databases, which would commit apart."""

    def __init__(self, inner: BodyTransaction, shared: Any) -> None:
        self._inner = inner
        self._fences = ExitStack()
        for connection in connections.all() if django_settings.configured else ():
            if connection is not shared:
                self._fences.enter_context(connection.execute_wrapper(_refuse_writes))

    def session(self) -> Any:
        return self._inner.session()

    def share_with_loop(self) -> bool:
        _refuse_a_coroutine()

    def finish_body(self) -> Executor:
        self._fences.close()
        return self._inner.finish_body()

    def commit(self) -> None:
        self._inner.commit()

    def close(self) -> bool:
        self._fences.close()
        return self._inner.close()


def _refuse_a_coroutine() -> NoReturn:
    raise SetupError(
        "In a Django project, a transactional body or step cannot be async: the ORM would write "
        "on another connection, and commit apart from the receipt. Make it an ordinary function."
    )


def _refuse_writes(
    execute: Callable[..., Any], sql: Any, parameters: Any, many: bool, context: dict[str, Any]
) -> Any:
    if not (isinstance(sql, str) and _HARMLESS.match(sql)):
        raise SetupError(
            f"A transactional task wrote to Django's database {context['connection'].alias!r}, "
            "which is not Onceproof's, so the write cannot commit with its receipt. Leave "
            "database_url out to use Django's default database, or declare another effect."
        )
    return execute(sql, parameters, many, context)
