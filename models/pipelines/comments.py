"""What the runtime has written back on a todo."""

from datetime import datetime

from sqlalchemy import BigInteger, Column, DateTime, ForeignKey, Index, Table, Text

from ..postgres.metadata import metadata
from ..postgres.statement import Executor, Statement
from .todos import todos

comments = Table(
    "comments",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("todo_id", Text(collation="C"), ForeignKey(todos.c.id), nullable=False),
    Column("text", Text, nullable=False),
    Column("at", DateTime(timezone=True), nullable=False),
    Index("comments_by_todo", "todo_id"),
)

_ADD = Statement(
    "INSERT INTO {schema}.comments (todo_id, text) VALUES (%(todo_id)s::text, %(text)s::text)"
)
_OF_TODOS = Statement("""
    SELECT todo_id, text, at, id FROM {schema}.comments WHERE todo_id = ANY(%(ids)s::text[])
""")


def add(executor: Executor, todo_id: str, text: str) -> None:
    executor.run(_ADD, todo_id=todo_id, text=text)


def of_todos(executor: Executor, ids: list[str]) -> list[tuple[str, str, datetime]]:
    """The todo's id, the text and the time, oldest first."""
    rows = sorted(executor.run(_OF_TODOS, ids=ids), key=lambda row: row[3])
    return [(todo_id, text, at) for todo_id, text, at, _ in rows]
