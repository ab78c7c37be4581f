"""The statements that write an operation's state. Each is guarded, and appends its own event."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from psycopg.errors import UniqueViolation

from .flow import restores
from .flow.gates import IS_NOT_PAUSED, NO_GATE_IS_WATCHED
from .flow.restores import Witness
from .liveness.heartbeats import IS_SILENT
from .moves import Move
from .operations import COLUMNS, RECORD, Record, Role, has_state
from .outbox import Message
from .outbox_writes import fill_from, follow, insert_from
from .payload import Payload
from .postgres.statement import NOW, WAKE_RELAYS, Executor, Statement, after
from .seats import first_in_line
from .states import State


class NewOperation(NamedTuple):
    key: str
    digests: str | None
    concurrency_key: str | None
    plain_key: str | None
    other_spellings: tuple[str, ...]
    message: Message
    delay: float = 0.0
    not_before: str | None = None  # an ISO 8601 time


class NewStep(NamedTuple):
    key: str
    parent: str
    role: str | None
    is_concurrent: bool


class Claimant(NamedTuple):
    token: str
    policy: str
    ttl: float
    worker: str


def log_of(source: str, data: str | None = None) -> str:
    return f"""logged AS (
        INSERT INTO {{schema}}.events (type, key, data)
        SELECT 'operation.' || state, key,
            jsonb_build_object('task', task, 'attempt', attempt) {f"|| {data}" if data else ""}
        FROM {source}
    )"""


_CONTENT = "%(queue)s::text, %(envelope)s::text, %(body_type)s::text, %(body)s::text"
_CONTENT_COLUMNS = "queue, envelope, body_type, body"
_IDENTITY = "key, plain_key, task, task_id, digests, generation"
_GIVEN_IDENTITY = """%(key)s::text, %(plain_key)s::text, %(task)s::text, %(task_id)s::text,
    %(digests)s::text, %(generation)s::int"""
BY_WORKER = "jsonb_build_object('worker', %(worker)s::text)"
_ALIVE_UNTIL = after("%(ttl)s::float8")
CLAIM = f"""
    state = 'running', claim = %(token)s::text, policy = %(policy)s::text, attempt = attempt + 1,
    due_at = NULL, alive_until = {_ALIVE_UNTIL}, window_from = coalesce(window_from, {NOW}),
    first_due_at = coalesce(first_due_at, due_at), revision = revision + 1, updated_at = {NOW}
"""
SUCCEED = f"""
    state = 'succeeded', error = NULL, in_doubt = false, slot = NULL, alive_until = NULL,
    revision = revision + 1, updated_at = {NOW}
"""

# Recording

_RECORD = Statement(f"""
    WITH created AS (
        INSERT INTO {{schema}}.operations
            ({_IDENTITY}, lane, state, due_at, arguments_type, arguments)
        VALUES (
            {_GIVEN_IDENTITY},
            %(concurrency_key)s::text, 'pending' || CASE WHEN %(lock_timeout)s::text IS NULL THEN ''
                ELSE left(set_config('lock_timeout', %(lock_timeout)s::text, true), 0) END,
            greatest({after("%(delay)s::float8")}, %(not_before)s::text::timestamptz),
            %(body_type)s::text, %(body)s::text
        )
        ON CONFLICT DO NOTHING
        RETURNING key, task, task_id, state, attempt, due_at, created_at
    ), {log_of("created")}, recorded AS (
        {insert_from("created", since="due_at", in_hand="%(in_hand)s::bool", content=_CONTENT)}
    )
    SELECT created_at, CASE WHEN NOT %(in_hand)s::bool THEN {WAKE_RELAYS}::text END FROM created
""")

_RECORD_MANY = Statement(f"""
    WITH given AS MATERIALIZED (
        SELECT nextval('{{schema}}.operations_id_seq') AS id,
            c ->> 0 AS key, c ->> 1 AS digests, c ->> 2 AS lane, c ->> 3 AS task_id,
            c ->> 4 AS body, s ->> 0 AS task, s ->> 1 AS queue, s ->> 2 AS envelope,
            s ->> 3 AS body_type, c ->> 6 AS plain_key, %(generation)s::int AS generation,
            greatest({after("(s ->> 4)::float8")}, (s ->> 5)::timestamptz) AS due_at
        FROM jsonb_array_elements(%(calls)s::text::jsonb) c,
            LATERAL (SELECT (SELECT %(shared)s::text::jsonb) -> (c ->> 5)::int AS s OFFSET 0) shared
    ), created AS (
        INSERT INTO {{schema}}.operations
            (id, {_IDENTITY}, lane, state, due_at, arguments_type, arguments)
        SELECT id, {_IDENTITY}, lane, 'pending', due_at, body_type, body
        -- In one order everywhere, so that two batches with common keys cannot deadlock.
        FROM given ORDER BY coalesce(plain_key, key) COLLATE "C"
        ON CONFLICT DO NOTHING
        RETURNING id
    ), in_use AS MATERIALIZED (
        SELECT id FROM given EXCEPT SELECT id FROM created
    ), fresh AS NOT MATERIALIZED (
        SELECT *, 'pending' AS state, 0 AS attempt FROM given
        WHERE id NOT IN (SELECT id FROM in_use)
    ), {log_of("fresh")}, recorded AS (
        {insert_from("fresh", since="due_at", in_hand="false", content=_CONTENT_COLUMNS)}
    )
    SELECT {NOW}, ARRAY(SELECT key FROM given WHERE (id IN (SELECT id FROM in_use)) IS TRUE),
        {WAKE_RELAYS}::text
""")


def _filling(given: str, callers: str, envelope: str, body: str) -> Statement:
    """`callers` is a query for keys with their task ids. `body` gives its type and its text."""
    return Statement(f"""
        WITH given AS (SELECT {given} AS calls), callers (key, task_id) AS ({callers}), filled AS (
            UPDATE {{schema}}.operations SET (arguments_type, arguments) = ({body})
            WHERE key = ANY(ARRAY(SELECT key FROM callers))
        ) {fill_from("callers", content=f"{envelope}, {body}")}
    """)


_CALL = "(SELECT calls FROM given) -> key"
_FILL = _filling(
    "%(calls)s::text::jsonb",
    "SELECT key, value ->> 0 FROM given, jsonb_each(calls)",
    f"{_CALL} ->> 1",
    f"{_CALL} ->> 2, {_CALL} ->> 3",
)
# A value in `jsonb` has a lower limit than one in `text`.
_FILL_ONE = _filling(
    "NULL",
    "SELECT %(key)s::text, %(task_id)s::text",
    "%(envelope)s::text",
    "%(body_type)s::text, %(body)s::text",
)

# The SQL function knows no `namespace` setting, so its generation is only a stand-in.
_BIND = Statement("""
    UPDATE {schema}.operations
    SET digests = %(digests)s::text, plain_key = %(plain_key)s::text,
        lane = %(concurrency_key)s::text, generation = coalesce(%(generation)s::int, generation)
    WHERE key = %(key)s::text AND digests IS NULL AND fingerprint IS NULL
""")


def _fields(new: NewOperation) -> dict[str, Any]:
    return {
        "key": new.key,
        "plain_key": new.plain_key,
        "digests": new.digests,
        "concurrency_key": new.concurrency_key,
        "delay": new.delay,
        "not_before": new.not_before,
        **new.message.fields(),
    }


def record(
    executor: Executor,
    new: NewOperation,
    generation: int,
    *,
    in_hand: bool = False,
    lock_timeout: str | None = None,
) -> Any:
    """The time, or None if the key is in use. A message that is `in_hand` is not sent again."""
    rows = executor.run(
        _RECORD, generation=generation, in_hand=in_hand, lock_timeout=lock_timeout, **_fields(new)
    )
    return rows[0][0] if rows else None


def record_many(
    executor: Executor, batch: Sequence[NewOperation], generation: int
) -> tuple[Any, list[str]]:
    """The time, and the keys that were already in use."""
    # What many calls have in common is sent once.
    shared: dict[tuple[Any, ...], int] = {}
    calls = []
    for key, digests, concurrency_key, plain_key, _, message, delay, not_before in batch:
        task, task_id, queue, envelope, body = message
        common = task, queue, envelope, body.content_type, delay, not_before
        place = shared.setdefault(common, len(shared))
        calls.append((key, digests, concurrency_key, task_id, body.text, place, plain_key))
    [row] = executor.run(
        _RECORD_MANY,
        generation=generation,
        calls=json.dumps(calls),
        shared=json.dumps(list(shared)),
    )
    return row[0], row[1]


def fill(executor: Executor, batch: Sequence[NewOperation]) -> None:
    """Adds the envelopes and bodies that were left out of `record_many`, in its transaction."""
    if len(batch) == 1:
        executor.run(_FILL_ONE, key=batch[0].key, **batch[0].message.fields())
        return
    calls = {n.key: (n.message.task_id, n.message.envelope, *n.message.body) for n in batch}
    executor.run(_FILL, calls=json.dumps(calls))


def bind(
    executor: Executor,
    key: str,
    *,
    digests: str | None,
    plain_key: str | None,
    concurrency_key: str | None,
    generation: int | None,
) -> None:
    """Adds what a sender without the task's code could not work out, if its plain key is free."""
    with suppress(UniqueViolation):
        executor.run(
            _BIND,
            key=key,
            digests=digests,
            plain_key=plain_key,
            concurrency_key=concurrency_key,
            generation=generation,
        )


# Claims

_RECORD_AND_CLAIM = Statement(f"""
    WITH claimed AS (
        INSERT INTO {{schema}}.operations (
            {_IDENTITY}, state, attempt, claim, policy, alive_until,
            window_from, arguments_type, arguments
        )
        SELECT {_GIVEN_IDENTITY}, 'running', 1,
            %(token)s::text, %(policy)s::text, {_ALIVE_UNTIL}, {NOW},
            %(body_type)s::text, %(body)s::text
        WHERE {NO_GATE_IS_WATCHED}
        ON CONFLICT DO NOTHING
        RETURNING key, task, task_id, state, attempt
    ), {log_of("claimed", BY_WORKER)}
    {insert_from("claimed", since=NOW, in_hand="true", content=_CONTENT)} RETURNING 1
""")

# Revision 1 means pending, never attempted and untouched since it was recorded.
UNTOUCHED = f"revision = 1 AND coalesce(digests, fingerprint) IS NOT NULL AND due_at <= {NOW}"

# It was suspended, and has changed in nothing that a look would have to judge.
_AWAKE = f"""waits_for <> '' AND {has_state(State.PENDING)} AND due_at <= {NOW}
    AND policy = %(policy)s::text AND lane IS NULL AND undoing IS NULL AND NOT cancel_requested"""


def _claiming_at_once(condition: str) -> Statement:
    return Statement(f"""
        WITH claimed AS (
            UPDATE {{schema}}.operations o SET {CLAIM}
            WHERE key = %(key)s::text AND task_id = %(task_id)s::text AND {condition}
                AND (digests = %(digests)s::text) IS NOT FALSE
                AND {NO_GATE_IS_WATCHED} AND {restores.STANDS}
            RETURNING key, task, state, attempt, retries, generation
        ), {log_of("claimed", BY_WORKER)}
        SELECT attempt, retries, generation, {restores.EPOCH} FROM claimed
    """)


_CLAIM_FIRST = _claiming_at_once(UNTOUCHED)
_CLAIM_WORKFLOW = _claiming_at_once(f"(({UNTOUCHED}) OR ({_AWAKE})) IS TRUE")

TAKEN_SEATS = "SELECT slot FROM {schema}.operations r WHERE r.lane = o.lane AND slot IS NOT NULL"

_CLAIM_AS_SEEN = Statement(f"""
    WITH claimed AS (
        UPDATE {{schema}}.operations o SET {CLAIM},
            slot = CASE WHEN lane IS NOT NULL THEN coalesce(slot, (
                SELECT min(n) FROM generate_series(1, %(concurrency_limit)s::int) n
                WHERE n NOT IN ({TAKEN_SEATS})
            )) END, digests = coalesce(%(digests)s::text, digests)
        WHERE key = %(key)s::text AND revision = %(revision)s::int AND {has_state(State.PENDING)}
            AND (NOT %(needs_approval)s::bool OR EXISTS (
                SELECT FROM {{schema}}.reviews r
                WHERE r.key = o.key AND r.kind = 'operation' AND r.state = 'approved'
            ))
            AND {restores.STANDS} AND {IS_NOT_PAUSED}
            AND (lane IS NULL OR slot IS NOT NULL OR (
                (SELECT count(*) FROM ({TAKEN_SEATS}) taken) < %(concurrency_limit)s::int
                AND (%(concurrency_limit)s::int > 1 OR %(out_of_turn)s::bool OR NOT EXISTS (
                    SELECT FROM {first_in_line("o.lane", "1")} earliest WHERE earliest.id < o.id
                ))
            ))
        RETURNING {COLUMNS}
    ), {log_of("claimed", BY_WORKER)}
    SELECT {RECORD} FROM claimed
""")

_WHILE_PARENT_GOES_ON = f"""parent AS (
    SELECT key, task, task_id, generation FROM {{schema}}.operations o
    WHERE key = %(parent)s::text AND claim = %(token)s::text AND {has_state(State.RUNNING)}
        AND CASE WHEN %(role)s::text = '{Role.UNDO}' THEN undoing IS NOT NULL
            ELSE undoing IS NULL AND NOT cancel_requested END
        AND {restores.STANDS}
    FOR SHARE
)"""

_CLAIM_NEW_STEP = Statement(f"""
    WITH {_WHILE_PARENT_GOES_ON}, claimed AS (
        INSERT INTO {{schema}}.operations (
            key, parent, task, task_id, generation, fingerprint, state, attempt, claim, policy,
            window_from, role, is_concurrent
        )
        SELECT %(key)s::text, key, task, task_id, generation, 'step', 'running', 1,
            %(token)s::text, %(policy)s::text, {NOW}, %(role)s::text, %(is_concurrent)s::bool
        FROM parent ON CONFLICT (key) DO NOTHING
        RETURNING key, task, state, attempt, generation
    ), {log_of("claimed", BY_WORKER)}
    SELECT attempt, 0, generation, {restores.EPOCH} FROM claimed
""")

_CLAIM_STEP_AGAIN = Statement(f"""
    WITH {_WHILE_PARENT_GOES_ON}, claimed AS (
        UPDATE {{schema}}.operations o SET
            state = 'running', claim = %(token)s::text, policy = %(policy)s::text,
            role = %(role)s::text, is_concurrent = %(is_concurrent)s::bool,
            attempt = attempt + 1, due_at = NULL, window_from = coalesce(window_from, {NOW}),
            revision = revision + 1, updated_at = {NOW}
        WHERE key = %(key)s::text AND revision = %(revision)s::int AND {has_state(State.PENDING)}
            AND (o.parent = (SELECT key FROM parent)) IS TRUE
        RETURNING key, task, state, attempt, retries, generation
    ), {log_of("claimed", BY_WORKER)}
    SELECT attempt, retries, generation, {restores.EPOCH} FROM claimed
""")


def record_and_claim(
    executor: Executor, new: NewOperation, generation: int, claimant: Claimant
) -> bool:
    fields = {**_fields(new), **claimant._asdict()}
    return bool(executor.run(_RECORD_AND_CLAIM, generation=generation, **fields))


def claim_at_once(
    executor: Executor,
    task: str,
    key: str,
    task_id: str,
    claimant: Claimant,
    digests: str | None,
    witness: Witness | None,
    is_workflow: bool,
) -> tuple[int, int, int, float] | None:
    """A first attempt, or a workflow's next after a wait, that needs no admission.

    Returns the attempt's number, the retries so far, the generation and the time.
    With `digests`, only if it was recorded with those; with a `witness`, only if that stands.
    """
    token, policy, ttl, worker = claimant
    rows = executor.run(
        _CLAIM_WORKFLOW if is_workflow else _CLAIM_FIRST,
        task=task,
        key=key,
        task_id=task_id,
        digests=digests,
        token=token,
        policy=policy,
        ttl=ttl,
        worker=worker,
        witness=witness and witness.key,
        witness_attempt=witness and witness.attempt,
    )
    return rows[0] if rows else None


def claim(
    executor: Executor,
    seen: Record,
    claimant: Claimant,
    *,
    needs_approval: bool,
    concurrency_limit: int,
    out_of_turn: bool,
    digests: str | None = None,
    witness: Witness | None = None,
    task: str | None = None,
) -> Record | None:
    """None if it has changed or is paused, or lacks its approval, its witness or a seat.

    `task` is its task's name now, which may not be the recorded one.
    """
    try:
        rows = executor.run(
            _CLAIM_AS_SEEN,
            key=seen.key,
            revision=seen.revision,
            task=task or seen.task,
            needs_approval=needs_approval,
            concurrency_limit=concurrency_limit,
            out_of_turn=out_of_turn,
            digests=digests,
            **restores.fields(witness),
            **claimant._asdict(),
        )
    except UniqueViolation:  # another claim took the same seat at the same moment
        return None
    return Record.of(rows[0]) if rows else None


def claim_step(
    executor: Executor, step: NewStep, revision: int, claimant: Claimant, witness: Witness | None
) -> tuple[int, int, int, float] | None:
    """Only while the claimant holds the parent, and that goes on. A new step has revision 0.

    Returns what `claim_at_once` does.
    """
    rows = executor.run(
        _CLAIM_STEP_AGAIN if revision else _CLAIM_NEW_STEP,
        key=step.key,
        parent=step.parent,
        role=step.role,
        is_concurrent=step.is_concurrent,
        revision=revision,
        token=claimant.token,
        policy=claimant.policy,
        worker=claimant.worker,
        witness=witness and witness.key,
        witness_attempt=witness and witness.attempt,
    )
    return rows[0] if rows else None


# Endings

FENCE = f"claim = %(token)s::text AND {has_state(State.RUNNING)}"

ENDED = f"""ended AS (
    UPDATE {{schema}}.operations o
    SET {SUCCEED}, result_type = %(result_type)s::text, result = %(result)s::text
    WHERE key = %(key)s::text AND {FENCE}
    RETURNING key, task, state, attempt, has_waiters, lane
)"""
_RECEIPT_SQL = f"WITH {ENDED}, {log_of('ended')} SELECT has_waiters, lane FROM ended"
_RECEIPT = Statement(_RECEIPT_SQL)
_RECEIPT_OF_PARENT = Statement(
    _RECEIPT_SQL.replace(
        FENCE,
        f"""{FENCE} AND NOT EXISTS (
            SELECT FROM {{schema}}.operations
            WHERE parent = %(key)s::text AND state IS DISTINCT FROM 'succeeded'
        )""",
    )
)

# The receipt locks the row until the commit. A process that freezes in between must lose it.
_RECEIPT_IN_TRANSACTION = Statement(
    _RECEIPT_SQL + ", set_config('idle_in_transaction_session_timeout', '30s', true) AS bounded"
)


_MOVE = Statement(f"""
    WITH moved AS (
        UPDATE {{schema}}.operations o SET
            state = %(state)s::text,
            due_at = {after("%(delay)s::float8")},
            error = CASE WHEN %(state)s::text <> 'succeeded' AND NOT %(restores_retries)s::bool
                THEN coalesce(%(error)s::text, error) END,
            result_type = %(result_type)s::text,
            result = %(result)s::text,
            in_doubt = coalesce(%(in_doubt)s::bool, in_doubt),
            maybe_applied = maybe_applied OR coalesce(%(in_doubt)s::bool, false),
            retries = CASE WHEN %(overrules)s::bool OR %(restores_retries)s::bool THEN 0
                ELSE retries + %(spends_retry)s::bool::int END,
            overruled = overruled OR %(overrules)s::bool,
            cancel_requested = cancel_requested AND NOT %(overrules)s::bool,
            generation = generation + %(new_generation)s::bool::int,
            window_from = CASE WHEN NOT %(restarts_window)s::bool THEN window_from END,
            unknown_since = CASE WHEN %(state)s::text = 'outcome_unknown' THEN {NOW} END,
            waits_for = coalesce(%(waits_for)s::text, left(waits_for, 0)),
            undoing = coalesce(undoing, %(undoing)s::text),
            raised = coalesce(%(raised)s::text, raised), is_passed = is_passed OR %(passes)s::bool,
            -- With `ordered`, it keeps its seat until it has ended.
            slot = CASE WHEN %(state)s::text IN ('pending', 'outcome_unknown')
                AND strpos(policy, '"ordered":true') > 0 THEN slot END,
            alive_until = NULL, revision = revision + 1, updated_at = {NOW}
        WHERE key = %(key)s::text AND revision = %(revision)s::int
            -- A heartbeat leaves the revision alone, so one may have come since the sweeper looked.
            AND (NOT %(if_silent)s::bool OR {IS_SILENT})
        RETURNING {COLUMNS}
    ), {log_of("moved", "%(data)s::text::jsonb")}, redirected AS (
        {follow("moved", is_new_revision=True)}
    )
    SELECT {RECORD}, (SELECT {WAKE_RELAYS}::text FROM redirected WHERE is_due) FROM moved
""")

# The revision stays, so that asking in vain does not make a person's decision stale.
_ASK_AGAIN = Statement(f"""
    WITH moved AS (
        UPDATE {{schema}}.operations o SET due_at = {after("%(delay)s::float8")}
        WHERE key = %(key)s::text AND revision = %(revision)s::int
            AND {has_state(State.OUTCOME_UNKNOWN)}
        RETURNING {COLUMNS}
    ), redirected AS (
        {follow("moved", is_new_revision=False)}
    )
    SELECT {RECORD}, {WAKE_RELAYS}::text FROM moved
""")

_REQUEST_CANCEL = Statement(f"""
    UPDATE {{schema}}.operations
    SET cancel_requested = true, revision = revision + 1, updated_at = {NOW}
    WHERE key = %(key)s::text AND revision = %(revision)s::int
    RETURNING {RECORD}
""")

_PASS = Statement(f"""
    UPDATE {{schema}}.operations SET is_passed = true, revision = revision + 1
    WHERE key = %(key)s::text AND revision = %(revision)s::int RETURNING {RECORD}
""")

_NOTE_UNDOABLE = Statement(
    f"UPDATE {{schema}}.operations SET role = '{Role.UNDOABLE}' WHERE key = %(key)s::text"
)

_TOUCH = Statement(
    "UPDATE {schema}.operations SET revision = revision + 1 WHERE key = %(key)s::text"
)


def write_receipt(
    executor: Executor, key: str, token: str, result: Payload, *, in_transaction: bool = False
) -> tuple[bool, str | None] | None:
    """Whether duplicates wait, and its concurrency key. None if the claim is not held."""
    rows = executor.run(
        _RECEIPT_IN_TRANSACTION if in_transaction else _RECEIPT,
        key=key,
        token=token,
        result_type=result.content_type,
        result=result.text,
    )
    return (rows[0][0], rows[0][1]) if rows else None


def write_receipt_of_parent(
    executor: Executor, key: str, token: str, result: Payload
) -> tuple[bool, str | None] | None:
    """As `write_receipt`, and also None if it has a step that has not succeeded."""
    rows = executor.run(
        _RECEIPT_OF_PARENT,
        key=key,
        token=token,
        result_type=result.content_type,
        result=result.text,
    )
    return (rows[0][0], rows[0][1]) if rows else None


def move(
    executor: Executor, seen: Record, to: Move, *, in_hand: bool = False, if_silent: bool = False
) -> Record | None:
    """None if the operation has changed since it was seen.

    The first caller's message follows it: due again for a retry or to carry the outcome, unless
    the mover has that message `in_hand` and answers it itself.
    """
    assert seen.state in to.transition.sources, f"{to.transition.name} from {seen.state}"
    rows = executor.run(
        _MOVE,
        key=seen.key,
        revision=seen.revision,
        state=str(to.state),
        delay=to.delay,
        error=to.error,
        result_type=to.result.content_type if to.result else None,
        result=to.result.text if to.result else None,
        in_doubt=to.in_doubt,
        spends_retry=to.spends_retry,
        restores_retries=to.restores_retries,
        restarts_window=to.restarts_window,
        overrules=to.overrules,
        new_generation=to.new_generation,
        waits_for=to.waits_for,
        undoing=to.undoing,
        raised=to.raised,
        passes=to.passes,
        data=json.dumps({**to.data, "error": to.error} if to.error else dict(to.data)),
        in_hand=in_hand,
        if_silent=if_silent,
    )
    return Record.of(rows[0]) if rows else None


def ask_again(
    executor: Executor, seen: Record, delay: float | None, *, in_hand: bool = False
) -> Record | None:
    """Sets when reconcile is asked next about an unknown outcome; never, if `delay` is None."""
    rows = executor.run(
        _ASK_AGAIN, key=seen.key, revision=seen.revision, delay=delay, in_hand=in_hand
    )
    return Record.of(rows[0]) if rows else None


def request_cancel(executor: Executor, seen: Record) -> Record | None:
    rows = executor.run(_REQUEST_CANCEL, key=seen.key, revision=seen.revision)
    return Record.of(rows[0]) if rows else None


def pass_over(executor: Executor, failed_step: Record) -> Record | None:
    rows = executor.run(_PASS, key=failed_step.key, revision=failed_step.revision)
    return Record.of(rows[0]) if rows else None


def note_undoable(executor: Executor, step_key: str) -> None:
    """For a step that began before its code had an `undo`."""
    executor.run(_NOTE_UNDOABLE, key=step_key)


def touch(executor: Executor, key: str) -> None:
    """Makes stale any decision about the operation that is being taken right now."""
    executor.run(_TOUCH, key=key)
