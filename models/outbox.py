"""The outbox table: one row for each Celery message that is still owed an answer.

`revision` is the operation's when the row was last redirected. It fences late bookkeeping.
"""

from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, DateTime, Index, Integer, Table, Text, text

from .flow.gates import NEXT_LOOK
from .liveness.served_queues import SERVED_BY
from .operations import CONCLUDED
from .payload import Payload
from .postgres.metadata import metadata
from .postgres.statement import (
    NOW,
    Executor,
    Statement,
    opaque,
)


class MessageState(StrEnum):
    """`since` is when the row entered its state; for DUE, when it is to be published."""

    DUE = "due"
    SENT = "sent"  # in the broker
    TAKEN = "taken"  # in some process's hands, and due again unless that finishes it
    PARKED = "parked"  # waits for its operation, a review or a seat
    KEPT = "kept"  # was answered `failed` or unknown, and goes out again on a decision
    HELD = "held"  # at its `gate`


class Obstacle(StrEnum):
    """Why work cannot go on."""

    NO_MESSAGE = "no_message"
    UNPUBLISHED = "unpublished"
    UNSERVED_QUEUE = "unserved_queue"
    UNKNOWN_TASK = "unknown_task"
    UNREADABLE = "unreadable"
    MISFIT = "misfit"  # a worker has the task and has read the call, and turned it away

    @property
    def preamble(self) -> str:
        """How a message's `error` begins, where that tells the obstacle."""
        return _PREAMBLES.get(self, "")


_PREAMBLES = {
    Obstacle.UNPUBLISHED: "It cannot be published: ",
    Obstacle.UNKNOWN_TASK: "A worker lacks its task: ",
    Obstacle.UNREADABLE: "A worker cannot read it: ",
}

# As SQL. Partial indexes and prepared plans need them in the text, not as parameters.
DUE, SENT, TAKEN, PARKED, KEPT, HELD = (f"'{state}'" for state in MessageState)
# A number, since the planner rewrites a comparison with `true` and then misses the index.
IS_HELD = f"((state = {HELD})::integer)"
WAITING_STATES = ("'awaiting_review'", "'outcome_unknown'", "'pending'")  # in the index's order
WITHDRAWN = "'cancelled', 'denied', 'expired', 'aborted'"
# The operation `o` waits for a message of its first caller, and none is on its way.
IS_STRANDED = f"""
    o.parent IS NULL AND (o.due_at IS NOT NULL OR o.state = 'awaiting_review') AND NOT EXISTS (
        SELECT FROM {{schema}}.outbox m
        WHERE m.key = o.key AND m.task_id = o.task_id COLLATE "C"
            AND m.state IS DISTINCT FROM {KEPT} OFFSET 0
    )
"""
OLDEST_FIRST = "ORDER BY m.state, m.since, m.id + 0 LIMIT %(limit)s::int"
# Written so that only the index by line can serve it.
IS_DUE = f"state IS NOT DISTINCT FROM {DUE}"
# A queue and a priority; empty for a message that the relay has yet to route.
LINE = '{schema}.line_of(queue, envelope) COLLATE "C"'
# Each line that has a message which is due, now or later. It costs one search for each.
LINES = f"""RECURSIVE lines(name) AS (
    (SELECT {LINE} FROM {{schema}}.outbox WHERE {IS_DUE} ORDER BY 1 LIMIT 1)
    UNION ALL SELECT (
        SELECT {LINE} FROM {{schema}}.outbox WHERE {IS_DUE} AND {LINE} > name ORDER BY 1 LIMIT 1
    ) FROM lines WHERE name IS NOT NULL
)"""
FIRST_IN_LINE = f"""(
    SELECT since FROM {{schema}}.outbox WHERE {IS_DUE} AND {LINE} = name
    ORDER BY {LINE}, since LIMIT 1
)"""
# The relay of 0.1.0 notes neither.
SENT_LINE = f"coalesce(line, {LINE})"
# One that was sent before goes alone, in case it was what stopped its pack. A worker that has read
# it, and only makes it wait, lifts that.
MAY_BE_PACKED = "revision = 1 AND resends = 0 AND line IS NULL"
PACK_AGAIN = "line = NULL"
SENT_AT = "CASE WHEN sent_at >= since THEN sent_at ELSE since + interval '10 s' END"
WEIGHT_UNIT = 2**15  # bytes of a large message that count as one more

outbox = Table(
    "outbox",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("key", Text(collation="C")),  # null for a plain task or a canvas
    Column("task", Text, nullable=False),
    Column("task_id", Text(collation="C"), nullable=False),
    Column("state", Text(collation="C"), nullable=False),
    Column("since", DateTime(timezone=True), nullable=False),
    Column("revision", Integer, nullable=False),
    Column("resends", Integer, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("queue", Text),
    Column("epoch", Text),
    Column("line", Text),  # as it was last sent
    Column("sent_at", DateTime(timezone=True)),  # by when the broker had it, or it left its gate
    Column("marked_at", DateTime(timezone=True)),  # when a marker was sent behind it
    Column("holder", Text),  # the worker that has it, if it has stayed there for a while
    Column("followed", Integer),  # the revision of the answer whose followers have been recorded
    Column("counted_at", DateTime(timezone=True)),  # since when a copy counts it in Celery's chord
    Column("gate", Text(collation="C")),  # that holds it, or has let it through and counts it
    Column("error", Text),
    Column("envelope", Text, nullable=False),
    Column("body_type", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Index("outbox_one_per_caller", "key", "task_id", unique=True),
    # With a plain id, a plan made while the table is empty may read this whole index to find one.
    Index("outbox_by_state", "state", "since", text("(id + 0)")),
    Index("outbox_by_task_id", "task_id"),
    Index(
        "outbox_at_gate",
        "gate",
        text(IS_HELD),
        text("(id + 0)"),
        postgresql_where=text("gate IS NOT NULL"),
    ),
    # And outbox_due_by_line, on LINE, since and id where IS_DUE. It names the schema.
)


class Message(NamedTuple):
    """Only the Celery layer reads `envelope` and `body`."""

    task: str
    task_id: str
    queue: str | None
    envelope: str
    body: Payload

    def fields(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "task_id": self.task_id,
            "queue": self.queue,
            "envelope": self.envelope,
            "body_type": self.body.content_type,
            "body": self.body.text,
        }


class Outgoing(NamedTuple):
    id: int
    key: str | None
    first_time: bool
    may_be_packed: bool
    message: Message


class Ticket(NamedTuple):
    """Whatever was sent down this line before it left the broker before this message.

    The rows that a relay has taken at one time go out in the order of their ids.
    """

    taken_at: datetime
    first_id: int
    line: str


class Held(NamedTuple):
    key: str
    task_id: str
    taken_at: datetime | None  # tells one sending of the message from another

    @property
    def name(self) -> tuple[str, str]:
        return self.key, self.task_id


class SentLine(NamedTuple):
    queue: str | None
    rows: int
    of_old_epoch: int
    last_id: int
    quiet_for: float  # seconds since its last message was sent
    marked_ago: float | None  # and since a marker was sent behind that one
    now: datetime


class InBroker(NamedTuple):
    """As far as anybody has reported."""

    rows_of_queue: int
    rows_of_line: int
    weight_of_line: int


class Parked(NamedTuple):
    since: datetime
    id: int
    key: str
    can_go: bool
    concurrency_key: str | None


class Place(NamedTuple):
    """In the index of operations by state."""

    state: str
    id: int


_IS_OWED = Statement(f"""
    SELECT 1 FROM {{schema}}.outbox
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text AND state IS DISTINCT FROM {KEPT}
""")
_WITH_TASK_IDS = Statement(
    "SELECT key, task_id FROM {schema}.outbox WHERE task_id = ANY(%(task_ids)s::text[])"
)

_NEXT_DUE = Statement(f"""
    SELECT (
        SELECT extract(epoch FROM since - {NOW})::float8 FROM {{schema}}.outbox m
        WHERE state = {DUE} ORDER BY state, since LIMIT 1
    ), {NEXT_LOOK}
""")

_NEXT_DUE_ELSEWHERE = Statement(f"""
    WITH {LINES}
    SELECT extract(epoch FROM min({FIRST_IN_LINE}) - {NOW})::float8, {NEXT_LOOK} FROM lines
    WHERE name <> ALL({opaque("full", "text[]")})
""")

_SENT_LINES = Statement(f"""
    SELECT DISTINCT ON (name) queue, count(*) OVER whole,
        count(*) FILTER (WHERE epoch <> %(epoch)s::text) OVER whole, id,
        extract(epoch FROM {NOW} - sent)::float8, extract(epoch FROM {NOW} - marked_at)::float8,
        {NOW}
    FROM (
        SELECT id, queue, epoch, marked_at, {SENT_LINE} AS name, {SENT_AT} AS sent
        FROM {{schema}}.outbox WHERE state = {SENT}
    ) m WINDOW whole AS (PARTITION BY name) ORDER BY name, sent DESC, id DESC
""")
_SENT_IN_LINE = Statement(f"""
    SELECT count(*), count(weight), coalesce(sum(weight), 0) FROM (
        SELECT CASE WHEN {LINE} = %(line)s::text THEN 1 + octet_length(body) / {WEIGHT_UNIT} END
        FROM {{schema}}.outbox WHERE state = {SENT} AND queue = %(queue)s::text
    ) m(weight)
""")
_SENT_WEIGHTS = Statement(f"""
    SELECT {LINE}, queue, sum(1 + octet_length(body) / {WEIGHT_UNIT})
    FROM {{schema}}.outbox WHERE state = {SENT} AND queue IS NOT NULL GROUP BY 1, 2
""")
_DUE_WORK = Statement("SELECT queue, messages FROM {schema}.due_work()")

# Each queue's are listed by one worker: the last that has said that it serves the queue.
# The limit comes first, or a worker with none would read them all.
_SCHEDULED = Statement(f"""
    SELECT since, task, task_id, queue, envelope, body_type,
        CASE WHEN octet_length(body) <= %(longest)s::int THEN body END
    FROM (SELECT * FROM {{schema}}.outbox m WHERE state = {DUE} AND since > {NOW} {OLDEST_FIRST}) m
    WHERE error IS NULL AND coalesce(queue, %(default_queue)s::text) IN ({SERVED_BY})
    ORDER BY since, id
""")
_BODY = Statement("""
    SELECT body_type, body FROM {schema}.outbox
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text
""")

_PARKED_AFTER = Statement(f"""
    SELECT m.since, m.id, m.key, o.key IS NULL OR {CONCLUDED}, o.lane
    FROM (
        SELECT since, id, key FROM {{schema}}.outbox m
        WHERE state = {PARKED} AND (state, since, id + 0) > (
            {PARKED}, coalesce(%(since)s::timestamptz, '-infinity'), %(id)s::bigint
        )
        {OLDEST_FIRST}
    ) m LEFT JOIN LATERAL (
        SELECT * FROM {{schema}}.operations WHERE key = m.key LIMIT 1
    ) o ON true
    ORDER BY m.since, m.id
""")

_PAGE_OF_EACH_STATE = " UNION ALL ".join(
    f"""(
        SELECT id, key, task_id, state, due_at, parent FROM {{schema}}.operations
        WHERE state BETWEEN {state} AND {state} AND state <> 'succeeded'
            AND {state} >= %(state)s::text COLLATE "C"
            AND id > CASE WHEN {state} = %(state)s::text THEN %(id)s::bigint ELSE 0 END
        ORDER BY state, id LIMIT %(limit)s::int
    )"""
    for state in WAITING_STATES
)
_STRANDED_AFTER = Statement(f"""
    WITH page AS MATERIALIZED (
        SELECT * FROM ({_PAGE_OF_EACH_STATE}) waiting ORDER BY state, id LIMIT %(limit)s::int
    )
    SELECT ARRAY(SELECT key FROM page o WHERE {IS_STRANDED}), state, id, (SELECT count(*) FROM page)
    FROM (SELECT state, id FROM page ORDER BY state DESC, id DESC LIMIT 1) last
""")


def is_owed(executor: Executor, key: str, task_id: str) -> bool:
    return bool(executor.run(_IS_OWED, key=key, task_id=task_id))


def with_task_ids(executor: Executor, task_ids: list[str]) -> list[tuple[str | None, str]]:
    return [(key, task_id) for key, task_id in executor.run(_WITH_TASK_IDS, task_ids=task_ids)]


def seconds_until_due(executor: Executor, full: list[str]) -> tuple[float | None, float | None]:
    """For a message, leaving out the lines that are `full`; and for a look at a gate."""
    [row] = executor.run(_NEXT_DUE_ELSEWHERE, full=full) if full else executor.run(_NEXT_DUE)
    return row[0], row[1]


def sent_lines(executor: Executor, epoch: str | None) -> list[SentLine]:
    return [SentLine(*row) for row in executor.run(_SENT_LINES, epoch=epoch)]


def in_broker(executor: Executor, queue: str, line: str) -> InBroker:
    return InBroker(*executor.run(_SENT_IN_LINE, queue=queue, line=line)[0])


def sent_weights(executor: Executor) -> list[tuple[str, str, int]]:
    """Each line that has messages in the broker, with its queue and their weight."""
    return [(line, queue, int(weight)) for line, queue, weight in executor.run(_SENT_WEIGHTS)]


def due_work(executor: Executor) -> dict[str | None, int]:
    """By queue: the messages that are due, in the broker or with a worker."""
    return {row[0]: row[1] for row in executor.run(_DUE_WORK)}


def scheduled(
    executor: Executor, worker: str, default_queue: str, limit: int, longest: int
) -> list[tuple[datetime, Message]]:
    """Its share of the next `limit`. A body of more than `longest` bytes is left empty."""
    rows = executor.run(
        _SCHEDULED, worker=worker, default_queue=default_queue, limit=limit, longest=longest
    )
    return [(row[0], Message._make((*row[1:5], Payload(row[5], row[6] or "")))) for row in rows]


def body_of(executor: Executor, key: str, task_id: str) -> Payload | None:
    return next((Payload(*row) for row in executor.run(_BODY, key=key, task_id=task_id)), None)


def parked_after(executor: Executor, last: Parked | None, limit: int) -> list[Parked]:
    since, id_ = (last.since, last.id) if last else (None, 0)
    return [Parked(*row) for row in executor.run(_PARKED_AFTER, since=since, id=id_, limit=limit)]


def stranded_after(
    executor: Executor, place: Place | None, limit: int
) -> tuple[list[str], Place | None]:
    """Their keys, among the next `limit` waiting operations; and where to go on, if anywhere."""
    rows = executor.run(_STRANDED_AFTER, limit=limit, **(place or Place("", 0))._asdict())
    if not rows:
        return [], None
    [(keys, state, id_, looked_at)] = rows
    return keys, Place(state, id_) if looked_at == limit else None
