"""The statements of `forget` and `prune`. None of them changes a state."""

from datetime import datetime
from typing import NamedTuple

from ..callers import DELETE_DUPLICATES
from ..flow.restores import NOTE_DROP
from ..outbox import KEPT, Message
from ..outbox_writes import DELETE_KEPT
from ..payload import Payload
from ..postgres.statement import NOW, Executor, Statement
from ..waits import DELETE_WAITS, ERASE_SIGNALS
from .join_erasure import (
    KEY_IS_NEEDED,
    KEY_WILL_BE_NEEDED,
    RECEIPT_IS_NEEDED,
    RECEIPT_WILL_BE_NEEDED,
)

ERASED_SUBJECT = "(erased)"

# These are erased with their todo, and never dropped.
_IS_PIPELINE_STEP = "(starts_with(o.key, 'run:') AND starts_with(o.task, 'onceproof.'))"
HAS_ENDED = """
    (o.state IN ('succeeded', 'failed', 'denied', 'expired', 'cancelled', 'aborted')) IS TRUE
    AND NOT EXISTS (
        SELECT FROM {schema}.operations step WHERE step.parent = o.key
            AND step.state IS NOT DISTINCT FROM 'outcome_unknown' OFFSET 0
    )
"""
_IS_PRUNABLE = f"""
    o.updated_at < %(cutoff)s::timestamptz AND {HAS_ENDED} AND NOT {_IS_PIPELINE_STEP}
    AND NOT EXISTS (
        SELECT FROM {{schema}}.outbox m WHERE m.key = o.key AND m.state <> {KEPT} OFFSET 0
    )
"""
_IS_OLD_TODO = """
    t.state NOT IN ('open', 'running', 'awaiting_review') AND t.updated_at < %(cutoff)s::timestamptz
"""
_FAMILIES = """ARRAY(
    SELECT unnest(%(keys)s::text[])
    UNION ALL SELECT key FROM {schema}.operations WHERE parent = ANY(%(keys)s::text[])
)"""

_CUTOFF = Statement(f"SELECT {NOW} - make_interval(secs => %(age)s::float8)")
_LOCK_ENDED = Statement(f"""
    SELECT {HAS_ENDED}, {_IS_PIPELINE_STEP} FROM {{schema}}.operations o
    WHERE key = %(key)s::text FOR UPDATE OF o
""")
_LOCK_PRUNABLE = Statement(f"""
    SELECT key, arguments IS NOT NULL FROM {{schema}}.operations o
    WHERE key = ANY(%(keys)s::text[]) AND (parent IS NULL) IS TRUE AND {_IS_PRUNABLE}
        AND NOT CASE WHEN %(to_drop)s::bool THEN {KEY_IS_NEEDED} ELSE {RECEIPT_IS_NEEDED} END
    FOR UPDATE OF o SKIP LOCKED
""")
_COUNT_PRUNABLE = Statement(f"""
    SELECT state, count(*) FROM {{schema}}.operations o
    WHERE parent IS NULL AND (%(also_erased)s::bool OR arguments IS NOT NULL) AND {_IS_PRUNABLE}
        AND NOT CASE WHEN %(also_erased)s::bool THEN {KEY_WILL_BE_NEEDED}
            ELSE {RECEIPT_WILL_BE_NEEDED} END
    GROUP BY state
""")
_COUNT_OLD_EVENTS = Statement(
    "SELECT count(*) FROM {schema}.events WHERE at < %(cutoff)s::timestamptz"
)

_ERASE = Statement(f"""
    WITH calls AS (
        UPDATE {{schema}}.reviews SET subject = '{ERASED_SUBJECT}', reason = NULL
        WHERE key = ANY(%(keys)s::text[]) AND kind = 'operation'
    ), unowed AS ({DELETE_KEPT}), repeats AS ({DELETE_DUPLICATES}), signals AS ({ERASE_SIGNALS})
    UPDATE {{schema}}.operations SET
        arguments_type = NULL, arguments = NULL, error = NULL, lane = NULL,
        raised = NULL, undoing = left(undoing, 0),
        digests = regexp_replace(digests, '=[^ ]*', '', 'g'),  -- the defaults that it kept
        result_type = CASE WHEN state = 'succeeded' THEN %(result_type)s::text END,
        result = CASE WHEN state = 'succeeded' THEN %(result)s::text END, revision = revision + 1
    WHERE key = ANY({_FAMILIES})
""")
_OWN_EVENT = "(starts_with(type, 'operation.') OR data ->> 'kind' = 'operation')"
_ERASE_IN_EVENTS = Statement(f"""
    UPDATE {{schema}}.events
    SET data = data - 'result' - 'reason' - 'error'
    WHERE key = ANY({_FAMILIES}) AND {_OWN_EVENT} AND data ?| '{{result,reason,error}}'
    RETURNING position
""")
_DUPLICATES = Statement("""
    SELECT DISTINCT data ->> 'task_id' FROM {schema}.events
    WHERE key = %(key)s::text AND type = 'operation.replayed'
""")
_SUBSCRIBERS = Statement("""
    SELECT key FROM unnest(%(cursors)s::bigint[]) cursor, LATERAL (
        SELECT key FROM {schema}.operations
        WHERE key > 'event:' || cursor || ':' AND key < 'event:' || cursor || ';'
            AND parent IS NULL OFFSET 0
    ) told
""")
_OWED = Statement(f"""
    SELECT state, task, task_id, queue, envelope, body_type, body FROM {{schema}}.outbox
    WHERE key = %(key)s::text AND task_id = %(task_id)s::text AND state <> {KEPT}
""")

_DELETE_EVENTS = Statement(f"""
    DELETE FROM {{schema}}.events WHERE position = ANY(ARRAY(
        SELECT position FROM {{schema}}.events e
        WHERE position = ANY(%(positions)s::bigint[])
            AND coalesce((
                SELECT CASE WHEN {_IS_PIPELINE_STEP} THEN {HAS_ENDED}
                    ELSE coalesce(o.parent, o.key) = ANY(%(erased)s::text[]) END
                FROM {{schema}}.operations o WHERE o.key = e.key
            ), true)
            AND coalesce(
                (SELECT {_IS_OLD_TODO} FROM {{schema}}.todos t WHERE t.key = e.key), true
            )
            AND NOT EXISTS (
                SELECT FROM {{schema}}.subscriptions s
                WHERE s.type = e.type AND s.position < e.position
            )
        FOR UPDATE OF e SKIP LOCKED
    )) RETURNING position
""")

_KEYS_AFTER = Statement("""
    SELECT id, key FROM {schema}.operations WHERE id > %(id)s::bigint AND id <= %(last)s::bigint
    ORDER BY id LIMIT %(limit)s::int
""")
_DROP = Statement(f"""
    WITH calls AS (
        DELETE FROM {{schema}}.reviews WHERE key = ANY(%(keys)s::text[]) AND kind = 'operation'
    ), unowed AS ({DELETE_KEPT}), repeats AS ({DELETE_DUPLICATES}), waits AS ({DELETE_WAITS}),
    noted AS ({NOTE_DROP}),
    endings AS (DELETE FROM {{schema}}.attempt_endings WHERE key = ANY({_FAMILIES}))
    DELETE FROM {{schema}}.operations WHERE key = ANY({_FAMILIES})
""")


class Standing(NamedTuple):
    has_ended: bool
    is_pipeline_step: bool


def cutoff(executor: Executor, age: float) -> datetime:
    moment: datetime = executor.run(_CUTOFF, age=age)[0][0]
    return moment


def lock(executor: Executor, key: str) -> Standing:
    rows = executor.run(_LOCK_ENDED, key=key)
    return Standing(*rows[0]) if rows else Standing(False, False)


def lock_prunable(
    executor: Executor, keys: list[str], cutoff: datetime, *, to_drop: bool = False
) -> dict[str, bool]:
    """Those that ended before the cutoff and owe no answer, and whether each has its payload."""
    return dict(executor.run(_LOCK_PRUNABLE, keys=keys, cutoff=cutoff, to_drop=to_drop))


def count_prunable(executor: Executor, cutoff: datetime, *, also_erased: bool) -> dict[str, int]:
    return dict(executor.run(_COUNT_PRUNABLE, cutoff=cutoff, also_erased=also_erased))


def count_old_events(executor: Executor, cutoff: datetime) -> int:
    return int(executor.run(_COUNT_OLD_EVENTS, cutoff=cutoff)[0][0])


def erase(executor: Executor, keys: list[str], receipt: Payload) -> None:
    """With their steps, reviews, and messages that were only kept for a retry."""
    executor.run(_ERASE, keys=keys, result_type=receipt.content_type, result=receipt.text)


def erase_in_events(executor: Executor, key: str) -> list[int]:
    """The positions of the events that held something."""
    return [position for (position,) in executor.run(_ERASE_IN_EVENTS, keys=[key])]


def duplicates(executor: Executor, key: str) -> list[str]:
    """The Celery ids of later callers that were answered."""
    return [task_id for (task_id,) in executor.run(_DUPLICATES, key=key)]


def subscribers_told(executor: Executor, cursors: list[int]) -> list[str]:
    """The operations that have one of these events as their argument, and no key of their own."""
    return [key for (key,) in executor.run(_SUBSCRIBERS, cursors=cursors)]


def owed(executor: Executor, key: str, task_id: str) -> tuple[str, Message] | None:
    """A message that has yet to be answered, with its state."""
    for state, task, id_, queue, envelope, *body in executor.run(_OWED, key=key, task_id=task_id):
        return state, Message(task, id_, queue, envelope, Payload(*body))
    return None


def delete_events(
    executor: Executor, positions: list[int], erased: list[str], cutoff: datetime
) -> set[int]:
    """Spares those of work that is not erased, and those that a subscriber has yet to get."""
    rows = executor.run(_DELETE_EVENTS, positions=positions, erased=erased, cutoff=cutoff)
    return {position for (position,) in rows}


def keys_after(executor: Executor, id_: int, last: int, limit: int) -> list[tuple[int, str]]:
    return [(row[0], row[1]) for row in executor.run(_KEYS_AFTER, id=id_, last=last, limit=limit)]


def drop(executor: Executor, keys: list[str]) -> None:
    executor.run(_DROP, keys=keys)
