"""The statements that erase a todo's text. What stays of its proof is the database's to say."""

import json
from datetime import datetime

from ..pipelines.runs import OWN_OPERATIONS
from ..pipelines.todos import IS_ERASABLE, RECORD, TodoRecord
from ..postgres.statement import NOW, Executor, Statement
from .erasure import ERASED_SUBJECT, HAS_ENDED

_NO_REQUEST = json.dumps({"body": "", "params": {}, "must_pass": [], "may_break": []})
_IS_OLD = f"{IS_ERASABLE} AND updated_at < %(cutoff)s::timestamptz"
_OF_ITS_RUNS = "run_id = ANY(ARRAY(SELECT id FROM {schema}.runs WHERE todo_id = %(id)s::text))"

_COUNT_OLD = Statement(f"SELECT count(*) FROM {{schema}}.todos WHERE {_IS_OLD}")
_OLD = Statement(f"""
    SELECT {RECORD.replace("t.request", "''")} FROM {{schema}}.todos t WHERE {_IS_OLD}
        AND (updated_at, id) > (coalesce(%(at)s::timestamptz, '-infinity'), %(id)s::text)
    ORDER BY updated_at, id LIMIT %(limit)s::int
""")
_STEPS = Statement(f"""
    SELECT step.* FROM {{schema}}.runs r, LATERAL (
        SELECT o.key, {HAS_ENDED} FROM {{schema}}.operations o
        WHERE {OWN_OPERATIONS} AND (parent IS NULL) IS TRUE OFFSET 0
    ) step
    WHERE r.todo_id = %(id)s::text ORDER BY key
""")
_TRY_LOCK = Statement("""
    SELECT 1 FROM {schema}.todos WHERE id = %(id)s::text AND (erased_at IS NULL) IS TRUE
    FOR NO KEY UPDATE SKIP LOCKED
""")
_TRY_LOCK_STEPS = Statement(f"""
    SELECT 1 FROM {{schema}}.operations o WHERE key = ANY(%(keys)s::text[]) AND {HAS_ENDED}
    FOR UPDATE OF o SKIP LOCKED
""")
_COUNT_LOGS = Statement(
    f"SELECT count(DISTINCT run_id) FROM {{schema}}.run_output WHERE {_OF_ITS_RUNS}"
)

_ERASE_REQUEST = Statement(f"""
    WITH erased AS (
        UPDATE {{schema}}.todos
        SET title = '{ERASED_SUBJECT}', request = %(request)s::text, erased_at = {NOW}
        WHERE id = %(id)s::text AND (erased_at IS NULL) IS TRUE RETURNING id
    ), said AS (
        DELETE FROM {{schema}}.comments WHERE todo_id = (SELECT id FROM erased)
    )
    INSERT INTO {{schema}}.comments (todo_id, text) SELECT id, %(note)s::text FROM erased
""")
_ERASE_RUNS = Statement(f"""
    WITH plans AS (
        UPDATE {{schema}}.runs SET feedback = '', plan_feedback = '', turned_away = NULL,
            ended_at = coalesce(ended_at, {NOW}),
            plan = CASE WHEN plan IS NOT NULL THEN '{ERASED_SUBJECT}' END
        WHERE todo_id = %(id)s::text
    ), found AS (
        UPDATE {{schema}}.evidence SET findings = {{schema}}.erased_findings(findings)
        WHERE {_OF_ITS_RUNS}
    ), judged AS (
        UPDATE {{schema}}.verdicts SET notes = {{schema}}.erased_notes(notes) WHERE {_OF_ITS_RUNS}
    ), shared AS (
        DELETE FROM {{schema}}.baselines WHERE {_OF_ITS_RUNS}
    ), printed AS (
        DELETE FROM {{schema}}.run_output WHERE {_OF_ITS_RUNS}
    ), decided AS (
        UPDATE {{schema}}.reviews SET subject = '{ERASED_SUBJECT}', reason = NULL
        WHERE key = %(key)s::text AND kind = 'todo'
    )
    UPDATE {{schema}}.events SET data = data - 'reason'
    WHERE key = %(key)s::text AND data ->> 'kind' = 'todo' AND data ? 'reason'
    RETURNING position
""")


def count_old(executor: Executor, cutoff: datetime) -> int:
    return int(executor.run(_COUNT_OLD, cutoff=cutoff)[0][0])


def old(
    executor: Executor, cutoff: datetime, after: TodoRecord | None, limit: int
) -> list[TodoRecord]:
    """Those that ended before the cutoff and are whole. Their requests are left out, for size."""
    at, id_ = (after.updated_at, after.id) if after else (None, "")
    return [
        TodoRecord(*row) for row in executor.run(_OLD, cutoff=cutoff, at=at, id=id_, limit=limit)
    ]


def steps(executor: Executor, todo_id: str) -> dict[str, bool]:
    """The keys of its runs' operations, and whether each has ended."""
    return dict(executor.run(_STEPS, id=todo_id))


def try_lock(executor: Executor, todo_id: str, steps: list[str]) -> bool:
    """False if it is erased, if a step has not ended, or if any of them is in use."""
    if not executor.run(_TRY_LOCK, id=todo_id):
        return False
    return len(executor.run(_TRY_LOCK_STEPS, keys=steps)) == len(steps)


def count_logs(executor: Executor, todo_id: str) -> int:
    return int(executor.run(_COUNT_LOGS, id=todo_id)[0][0])


def erase(executor: Executor, todo: TodoRecord, note: str) -> list[int]:
    """`note` takes the place of its comments. Returns the positions of events that held text."""
    # In this order, because the triggers let evidence be erased only once its todo is.
    # One of them also drops the todo's other terms, and its hidden tests.
    executor.run(_ERASE_REQUEST, id=todo.id, request=_NO_REQUEST, note=note)
    return [position for (position,) in executor.run(_ERASE_RUNS, id=todo.id, key=todo.key)]
