"""The todos table. Each change of state appends its own event, and a trigger checks it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
    DateTime,
    Index,
    Select,
    Table,
    Text,
    literal,
    select,
    text,
)

from ..postgres.metadata import metadata
from ..postgres.statement import NOW, Executor, Row, Statement

_Name = Text(collation="C")
IS_ERASABLE = "erased_at IS NULL AND state NOT IN ('open', 'running', 'awaiting_review')"

todos = Table(
    "todos",
    metadata,
    Column("id", _Name, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("key", _Name, nullable=False, unique=True),
    Column("title", Text, nullable=False),
    Column("pipeline", _Name, nullable=False),
    Column("state", _Name, nullable=False),
    Column("request", Text, nullable=False),
    Column("follows", _Name),
    Column("follow_up", _Name),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("updated_at", DateTime(timezone=True), nullable=False),
    Column("erased_at", DateTime(timezone=True)),
    Column("terms", Text),
    Column("hidden_tests", Text),
    Column("predecessors", ARRAY(Text)),
    Column("rejudging", Text),
    Index("todos_in_order", "position"),
    Index("todos_to_erase", "updated_at", "id", postgresql_where=text(IS_ERASABLE)),
    Index("todos_by_state", "state", "position"),
)


class NewTodo(NamedTuple):
    id: str
    key: str
    title: str
    pipeline: str
    state: str
    request: str
    # A follow-up gets the rest from the todo that it follows, by a trigger.
    follows: str | None = None
    terms: str | None = None
    hidden_tests: str | None = None  # JSON: text by path. No record carries it
    predecessors: list[str] | None = None


class TodoRecord(NamedTuple):
    id: str
    key: str
    title: str
    pipeline: str
    state: str
    request: str  # JSON: the body, params, must_pass and may_break
    follows: str | None
    follow_up: str | None
    created_at: datetime
    updated_at: datetime
    erased_at: datetime | None = None
    terms: str | None = None  # JSON: the base, the proof and the paths of hidden tests
    predecessors: list[str] | None = None
    rejudging: str | None = None  # JSON: the terms that a person gave to this follow-up


RECORD = ", ".join(f"t.{name}" for name in TodoRecord._fields)


def _logged(change: str) -> Statement:
    return Statement(f"""
        WITH t AS ({change} RETURNING *), logged AS (
            INSERT INTO {{schema}}.events (type, key, data)
            SELECT 'todo.' || state, key, jsonb_strip_nulls(%(data)s::text::jsonb
                || jsonb_build_object('pipeline', pipeline, 'follow_up', follow_up)) FROM t
        )
        SELECT {RECORD} FROM t
    """)


_TYPES = {**dict.fromkeys(NewTodo._fields, "text"), "predecessors": "text[]"}
_INSERT = _logged(f"""
    INSERT INTO {{schema}}.todos ({", ".join(NewTodo._fields)})
    VALUES ({", ".join(f"%({name})s::{type_}" for name, type_ in _TYPES.items())})
    ON CONFLICT (key) DO NOTHING
""")
_MOVE = _logged(f"""
    UPDATE {{schema}}.todos
    SET state = %(state)s::text, follow_up = %(follow_up)s::text, updated_at = {NOW}
    WHERE id = %(id)s::text AND state IS NOT DISTINCT FROM %(was)s::text
""")
_BY_KEY = f"SELECT {RECORD} FROM {{schema}}.todos t WHERE key = %(key)s::text"
_READ = Statement(_BY_KEY)
_LOCK = Statement(f"{_BY_KEY} FOR NO KEY UPDATE")
_STATE = Statement("SELECT state FROM {schema}.todos WHERE key = %(key)s::text")
_STATES = Statement("SELECT id, state FROM {schema}.todos WHERE id = ANY(%(ids)s::text[])")
_REQUESTS = Statement("SELECT id, request FROM {schema}.todos WHERE id = ANY(%(ids)s::text[])")
_HIDDEN_TESTS = Statement("SELECT hidden_tests FROM {schema}.todos WHERE id = %(id)s::text")
_REJUDGE = Statement(f"""
    UPDATE {{schema}}.todos t SET rejudging = %(terms)s::text WHERE id = %(id)s::text
    RETURNING {RECORD}
""")
_COUNTS = Statement("SELECT pipeline, state, count(*) FROM {schema}.todos GROUP BY 1, 2")


def _one(rows: list[Row]) -> TodoRecord | None:
    return TodoRecord(*rows[0]) if rows else None


def insert(executor: Executor, new: NewTodo) -> TodoRecord | None:
    """None if the key is in use."""
    return _one(executor.run(_INSERT, **new._asdict(), data="{}"))


def move(
    executor: Executor,
    seen: TodoRecord,
    state: str,
    data: Mapping[str, Any] = {},
    follow_up: str | None = None,
) -> TodoRecord | None:
    """None if the todo is no longer as it was seen."""
    changes = {"state": state, "follow_up": follow_up, "data": json.dumps(dict(data))}
    return _one(executor.run(_MOVE, id=seen.id, was=seen.state, **changes))


def read(executor: Executor, key: str, *, lock: bool = False) -> TodoRecord | None:
    """Whoever changes a todo, its runs or its review takes this lock first."""
    return _one(executor.run(_LOCK if lock else _READ, key=key))


def hidden_tests(executor: Executor, todo_id: str) -> str | None:
    text: str | None = executor.run(_HIDDEN_TESTS, id=todo_id)[0][0]
    return text


def rejudge(executor: Executor, follow_up: TodoRecord, terms: str) -> TodoRecord:
    """A trigger allows it once, before the follow-up has a run."""
    return TodoRecord(*executor.run(_REJUDGE, id=follow_up.id, terms=terms)[0])


def state_of(executor: Executor, key: str) -> str | None:
    rows = executor.run(_STATE, key=key)
    return rows[0][0] if rows else None


def states_by_id(executor: Executor, ids: list[str]) -> dict[str, str]:
    return {row[0]: row[1] for row in executor.run(_STATES, ids=ids)}


def with_requests(executor: Executor, records: Sequence[TodoRecord]) -> list[TodoRecord]:
    requests: dict[str, str] = dict(executor.run(_REQUESTS, ids=[each.id for each in records]))
    return [each._replace(request=requests[each.id]) for each in records]


def counts(executor: Executor) -> dict[tuple[str, str], int]:
    return {(pipeline, state): count for pipeline, state, count in executor.run(_COUNTS)}


def newest_first(
    *,
    state: str | None,
    pipeline: str | None,
    since: datetime | None,
    after: str | None,
    search: str | None,
    limit: int,
) -> Select[Any]:
    """Their requests, which may be large, are left empty."""
    columns = todos.c
    query = select(
        *(literal("") if name == "request" else columns[name] for name in TodoRecord._fields)
    )
    if state is not None:
        query = query.where(columns.state == state)
    if pipeline is not None:
        query = query.where(columns.pipeline == pipeline)
    if since is not None:
        query = query.where(columns.created_at >= since)
    if search is not None:
        query = query.where(
            columns.key.contains(search, autoescape=True)
            | columns.title.icontains(search, autoescape=True)
        )
    if after is not None:
        last = todos.alias()
        position = select(last.c.position).where(last.c.key == after).scalar_subquery()
        query = query.where(columns.position < position)
    return query.order_by(columns.position.desc()).limit(limit)
