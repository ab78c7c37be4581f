"""Logical replication copies rows, and leaves every sequence behind them.

One that is at its start mends itself, in its column's default, before it numbers a row. One that
was copied earlier than the rows is found here. Event cursors have `events.last_cursor`.
"""

from .postgres.statement import Executor, Statement

_CATCH_UP = Statement("SELECT {schema}.catch_up_sequences()")


def catch_up(executor: Executor) -> None:
    executor.run(_CATCH_UP)
