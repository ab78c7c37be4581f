"""Running statements on one of Django's connections."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from django.db import Error, transaction

from ..statement import Executor, Row, Statement


class DjangoExecutor:
    def __init__(self, connection: Any, schema: str) -> None:
        self._connection = connection
        self._schema = schema

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        with with_sqlstate(), self._connection.cursor() as cursor:
            cursor.execute(statement.sql(self._schema), parameters)
            rows = cursor.fetchall() if cursor.description is not None else []
        return [tuple(map(_aware, row)) for row in rows]

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        with transaction.atomic(using=self._connection.alias):
            yield self


def is_held(connection: Any) -> bool:
    """Whether somebody has begun a transaction on it, and will end it."""
    by_hand = connection.connection is not None and not connection.autocommit
    return bool(connection.in_atomic_block or (by_hand and connection.settings_dict["AUTOCOMMIT"]))


def _aware(value: object) -> object:
    """Without USE_TZ, Django gives times in TIME_ZONE, which it has made this process's own."""
    return value.astimezone(UTC) if isinstance(value, datetime) and not value.tzinfo else value


@contextmanager
def with_sqlstate() -> Iterator[None]:
    """Django's errors hide the code that tells a deadlock from a refusal."""
    try:
        yield
    except Error as error:
        cause = error.__cause__
        error.sqlstate = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        raise
