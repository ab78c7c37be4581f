"""Executors around a caller's, for sessions on which our statements would not run as they are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .statement import Executor, Row, Statement

_SET_DATE_STYLE = Statement("SELECT set_config('DateStyle', %(style)s::text, true)")


class _Around(ABC):
    def __init__(self, inner: Executor) -> None:
        self._inner = inner

    @abstractmethod
    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]: ...

    @contextmanager
    def atomic(self) -> Iterator[Executor]:
        with self._inner.atomic():
            yield self


class TwoPhase(_Around):
    """Postgres cannot prepare a transaction that has notified, so relays find these by polling."""

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        return self._inner.run(statement.quiet, **parameters)


class OtherDateStyle(_Around):
    """psycopg reads times only in the ISO style. The caller gets its own style back."""

    def __init__(self, inner: Executor, style: str) -> None:
        super().__init__(inner)
        self._style = style

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        with self._inner.atomic():
            self._inner.run(_SET_DATE_STYLE, style="ISO")
            rows = self._inner.run(statement, **parameters)
            self._inner.run(_SET_DATE_STYLE, style=self._style)
        return rows
