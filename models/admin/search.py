"""Finding operations, reviews and what belongs to one key, without reading the whole history."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, case, exists, func, literal_column, select, tuple_

from .. import outlines
from ..events import EVENT
from ..joins import id_of_group, join_members
from ..operations import Record, operations
from ..outlines import Outline
from ..postgres.database import Database
from ..postgres.statement import NOW, Executor, Row, Statement, opaque, readable_time
from ..reviews import ReviewRecord, reviews
from ..slices import SMALL_BYTES, slices
from ..states import State
from ..waits import Kind
from . import key_index
from .counts import ERROR_TYPE, MESSAGE_STATE

_LAST_CHARACTER = "\U0010ffff"
_LAST_ID = 2**63 - 1
# Ids follow creation times, give or take the length of a statement or a step of the clock.
_DISORDER = timedelta(minutes=5)
_CLOSE_ENOUGH = 5_000
_KEYS_AT_ONCE = 1_000


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """`since` and `until` are about creation. `error` is text that the error holds.

    `error_type` is exactly that of a `Cause`. `text` is a whole part of the key, or several in a
    row; a provider key; or a caller's Celery id.
    """

    state: State | None = None
    task: str | None = None
    prefix: str | None = None
    error: str | None = None
    error_type: str | None = None
    text: str | None = None
    group: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    with_steps: bool = True
    only_workflows: bool = False  # and their steps
    without_stand_ins: bool = False  # workflows that are unknown only because a step is


class Waiting(NamedTuple):
    """A message in the outbox, without its contents."""

    task_id: str
    state: str
    since: datetime
    queue: str | None
    resends: int
    error: str | None


# Bisects the ids, because an index on created_at would slow every claim and receipt.
_IDS_AROUND = Statement(f"""
    WITH RECURSIVE span(low, high) AS (
        SELECT 0::bigint, coalesce(max(id), 0) FROM {{schema}}.operations
        UNION ALL
        SELECT CASE WHEN is_before THEN middle ELSE low END,
            CASE WHEN is_before THEN high ELSE middle END
        FROM span, LATERAL (SELECT (low + high) / 2 AS middle) half, LATERAL (
            SELECT created_at < %(moment)s::timestamptz AS is_before FROM {{schema}}.operations
            WHERE id >= middle ORDER BY id LIMIT 1
        ) probe
        WHERE high - low > {_CLOSE_ENOUGH}
    )
    SELECT max(low), CASE WHEN min(high) < max(high) THEN (
        SELECT min(id) FROM {{schema}}.operations WHERE id >= (SELECT min(high) FROM span)
    ) END FROM span
""")
_ID = Statement("SELECT id FROM {schema}.operations WHERE key = %(key)s::text")
_OUTLINES = Statement(f"""
    SELECT {outlines.OUTLINE} FROM {{schema}}.operations WHERE key = ANY({opaque("keys", "text[]")})
""")
_SIGNAL_DATA = Statement(f"""
    SELECT data_type, data FROM {{schema}}.waits
    WHERE key = %(key)s::text AND kind = '{Kind.SIGNAL}' AND name = %(name)s::text
""")
_TASKS = Statement("""
    WITH RECURSIVE found(name) AS (
        SELECT min(task) FROM {schema}.operations
        UNION ALL
        SELECT (SELECT min(task) FROM {schema}.operations WHERE task > name)
        FROM found WHERE name IS NOT NULL
    )
    SELECT name FROM found WHERE name IS NOT NULL
""")
_LATEST_EVENTS = Statement(f"""
    WITH of_key AS MATERIALIZED (SELECT * FROM {{schema}}.events WHERE key = %(key)s::text)
    SELECT {EVENT}, count(*) OVER () FROM of_key ORDER BY position DESC LIMIT %(limit)s::int
""")
_MESSAGES = Statement(f"""
    SELECT task_id, {MESSAGE_STATE}, {readable_time("since")}, queue, resends, error
    FROM {{schema}}.outbox WHERE key = %(key)s::text
    ORDER BY key, task_id LIMIT %(limit)s::int
""")


def ids_around(executor: Executor, moment: datetime) -> tuple[int, int]:
    """Operations with lower ids were all created before `moment`; with higher ones, after it."""
    [(low, _)] = executor.run(_IDS_AROUND, moment=moment - _DISORDER)
    [(_, high)] = executor.run(_IDS_AROUND, moment=moment + _DISORDER)
    return low, high or _LAST_ID


def matching(
    database: Database, criteria: Criteria, limit: int, after: str | None
) -> list[Outline]:
    """Newest first; with a prefix, in the order of the keys. `after` is an existing key."""
    column = operations.c
    now = Statement(NOW).sql(database.schema)
    fields: list[ColumnElement[Any]] = [literal_column(each) for each in outlines.columns(now)]
    query = select(*fields).select_from(operations)
    query = query.where(*_conditions(criteria))
    low = ids_around(database, criteria.since)[0] if criteria.since else 0
    high = ids_around(database, criteria.until)[1] if criteria.until else _LAST_ID
    if criteria.prefix:
        query = query.where(
            column.key >= criteria.prefix,
            column.key < criteria.prefix + _LAST_CHARACTER * 2,
            column.key > (after or ""),
            *_equalities(criteria.state, criteria.task),
        ).order_by(column.key)
    else:
        if after is not None:
            high = min([high, *(last - 1 for (last,) in database.run(_ID, key=after))])
        query = _newest_first(query, criteria)
    spans: Iterable[tuple[int, int]] = [(low, high)]
    if criteria.text and not criteria.prefix:
        spans = key_index.spans_to_read(database, criteria.text)
    rows: list[Row] = []
    for first, last in spans:
        if len(rows) == limit:
            break
        if first <= high and last >= low:
            within = column.id.between(max(first, low), min(last, high))
            rows += database.query(query.where(within).limit(limit - len(rows)))
    return [Outline.of(row) for row in rows]


def _conditions(criteria: Criteria) -> list[ColumnElement[bool]]:
    column, conditions = operations.c, []
    if criteria.since is not None:
        conditions.append(column.created_at >= criteria.since)
    if criteria.until is not None:
        conditions.append(column.created_at < criteria.until)
    if not criteria.with_steps:
        conditions.append(column.parent.is_(None))
    if criteria.only_workflows:
        conditions.append(column.parent.is_not(None) | column.policy.contains('"effect":"steps"'))
    if criteria.error:
        conditions.append(column.error.icontains(criteria.error, autoescape=True))
    if criteria.error_type is not None:
        conditions.append(literal_column(ERROR_TYPE) == criteria.error_type)
    if criteria.text:
        conditions.append(key_index.matches(criteria.text))
    if criteria.without_stand_ins:
        step = operations.alias("step").c
        is_unknown = step.state.is_not_distinct_from(str(State.OUTCOME_UNKNOWN))
        conditions.append(~exists().where(step.parent == column.key, is_unknown))
    if criteria.group is not None:
        conditions.append(_is_member(criteria.group, criteria.state))
    return conditions


def _is_member(group: str, state: State | None) -> ColumnElement[bool]:
    """A member's unknown step counts too, since that is what a person settles."""
    column, member = operations.c, join_members.c
    of_group = member.join_id == id_of_group(group)
    if state is State.OUTCOME_UNKNOWN:
        return exists().where(of_group, member.key == func.coalesce(column.parent, column.key))
    return column.id.in_(select(member.place).where(of_group))


def _equalities(state: State | None, task: str | None) -> list[ColumnElement[bool]]:
    column = operations.c
    # A literal, so that the planner can see that the partial index covers it.
    by_state = [column.state == literal_column(f"'{State(state)}'")] if state else []
    return by_state + ([column.task == task] if task is not None else [])


def _newest_first(query: Select[Any], criteria: Criteria) -> Select[Any]:
    """A range of one value makes the planner use that column's index.

    Given `=`, it would walk back through all ids, and hope that the matches are recent.
    """
    column, state, task = operations.c, criteria.state, criteria.task
    if state not in (None, State.SUCCEEDED):
        leading, value = column.state, str(state)
        query = query.where(column.state != literal_column("'succeeded'"), *_equalities(None, task))
    elif task is not None:
        leading, value = column.task, task
        query = query.where(*_equalities(state, None))
    else:
        return query.where(*_equalities(state, None)).order_by(column.id.desc())
    query = query.where(leading >= value, leading <= value)
    return query.order_by(leading.desc(), column.id.desc())


def outlines_of(executor: Executor, keys: list[str]) -> Iterator[Record]:
    """Those that exist, in no order, with large arguments and results left empty."""
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        yield from map(Record.of, executor.run(_OUTLINES, keys=keys[first : first + _KEYS_AT_ONCE]))


def signal_data(executor: Executor, key: str, name: str) -> tuple[str | None, str | None]:
    """Its content type and its text, unless it has been erased."""
    rows = executor.run(_SIGNAL_DATA, key=key, name=name)
    return (rows[0][0], rows[0][1]) if rows else (None, None)


def task_names(executor: Executor) -> list[str]:
    return [name for (name,) in executor.run(_TASKS)]


def latest_events(executor: Executor, key: str, limit: int) -> tuple[list[Row], int]:
    """Oldest first, and how many there are in all. Their positions may be provisional."""
    rows = executor.run(_LATEST_EVENTS, key=key, limit=limit)
    return [row[:-1] for row in reversed(rows)], rows[0][-1] if rows else 0


def messages(executor: Executor, key: str, limit: int) -> list[Waiting]:
    return [Waiting(*row) for row in executor.run(_MESSAGES, key=key, limit=limit)]


def reviews_in(
    database: Database, state: str | None, limit: int, after: tuple[str, int] | None
) -> Iterator[ReviewRecord]:
    """The longest waiting first if `state` is open, else the newest first."""
    column, query = reviews.c, _reviews(database, state)
    order = (column.opened_at, column.key, column.version)
    if after is not None:
        last = reviews.alias().c
        opened_at = select(last.opened_at).where(last.key == after[0], last.version == after[1])
        place, mark = tuple_(*order), tuple_(opened_at.scalar_subquery(), *after)
        query = query.where(place > mark if state == "open" else place < mark)
    query = query.order_by(*(order if state == "open" else (each.desc() for each in order)))
    return _with_subjects(database, database.query(query.limit(limit)))


def latest_reviews(
    database: Database,
    state: str | None,
    since: datetime | None,
    limit: int,
    after: tuple[datetime, str] | None,
) -> Iterator[ReviewRecord]:
    """The latest version of each key, newest first. `after` is a time of opening and a key."""
    column, later = reviews.c, reviews.alias().c
    query = _reviews(database, state).where(
        ~exists().where(later.key == column.key, later.version > column.version)
    )
    if since is not None:
        query = query.where(column.opened_at >= since)
    if after is not None:
        query = query.where(tuple_(column.opened_at, column.key) < after)
    query = query.order_by(column.opened_at.desc(), column.key.desc())
    return _with_subjects(database, database.query(query.limit(limit)))


def _with_subjects(database: Database, rows: list[Row]) -> Iterator[ReviewRecord]:
    """A subject spells out a call's arguments, so long ones are read a few at a time."""
    column = reviews.c
    for some in slices(rows, lambda row: row[-1]):
        found = [ReviewRecord(*row[:-1]) for row in some]
        long = [row[:2] for row in some if row[-1]]
        query = select(column.key, column.version, column.subject)
        query = query.where(tuple_(column.key, column.version).in_(long))
        subjects = {row[:2]: row[2] for row in database.query(query)} if long else {}
        for each in found:
            yield each._replace(subject=subjects.pop((each.key, each.version), each.subject))


def _reviews(database: Database, state: str | None) -> Select[Any]:
    """One that is overdue counts as expired, also before a sweeper has closed it."""
    column = reviews.c
    now = literal_column(Statement(NOW).sql(database.schema), column.opened_at.type)
    is_open = column.state == literal_column("'open'")
    is_overdue = func.coalesce(is_open & (column.expires_at <= now), False)
    size = func.octet_length(column.subject)
    short = {"subject": case((size > SMALL_BYTES, ""), else_=column.subject)}
    stored = (short.get(name, column[name]) for name in ReviewRecord._fields[:-1])
    query = select(*stored, is_overdue, case((size > SMALL_BYTES, size), else_=0))
    if state == "open":
        return query.where(is_open, ~is_overdue)
    if state == "expired":
        return query.where((column.state == state) | is_overdue)
    return query if state is None else query.where(column.state == state)
