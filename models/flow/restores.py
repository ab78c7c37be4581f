"""Noticing that Postgres has lost a claim that it had committed, and holding what could repeat."""

import json
from enum import Enum, auto
from typing import NamedTuple

from ..postgres.statement import NOW, Executor, Statement, opaque
from .gates import RESTORE

# Rows of `turns`. After either, a claim that is missing has an explanation.
_NOTICED, _DROPPED = "restore noticed", "keys dropped"


class Witness(NamedTuple):
    """A claim that was committed."""

    key: str
    attempt: int
    at: float  # by the database's clock


class Fate(Enum):
    STANDS = auto()
    EXPLAINED = auto()  # it is gone, but somebody has dropped its key or acted on the restore
    LOST = auto()


# Parts of a claim.
STANDS = """(%(witness)s::text IS NULL OR EXISTS (
    SELECT FROM {schema}.operations w
    WHERE w.key = %(witness)s::text AND w.attempt >= %(witness_attempt)s::int
))"""
EPOCH = f"extract(epoch FROM {NOW})::float8"

# pg_restore drops the triggers first, and makes them last.
_IS_UNDER_WAY = Statement("""
    SELECT NOT EXISTS (
        SELECT FROM pg_trigger
        WHERE tgrelid = to_regclass('{schema}.operations') AND tgname = 'check_transition'
    )
""")
# A standby that lags would lack the claim too, but it refuses a statement that may lock.
_FATE = Statement(f"""
    SELECT {STANDS}, EXISTS (
        SELECT FROM {{schema}}.turns WHERE taken_at > to_timestamp(%(at)s::float8) AND (
            chore = '{_NOTICED}' OR chore = '{_DROPPED}'
                AND NOT EXISTS (SELECT FROM {{schema}}.operations WHERE key = %(witness)s::text)
        ) FOR KEY SHARE
    )
""")


def _noting(chore: str) -> str:
    return f"""
        INSERT INTO {{schema}}.turns VALUES ('{chore}', '', {NOW})
        ON CONFLICT (chore) DO UPDATE SET taken_at = excluded.taken_at
    """


NOTE_DROP = _noting(_DROPPED)

_HOLD = Statement(f"""
    WITH noted AS ({_noting(_NOTICED)}), held AS (
        INSERT INTO {{schema}}.gates AS g (name, paused_at)
        SELECT '{RESTORE}' || task, {NOW} FROM unnest({opaque("tasks", "text[]")}) task ORDER BY 1
        ON CONFLICT (name) DO UPDATE SET paused_at = excluded.paused_at RETURNING name
    )
    INSERT INTO {{schema}}.events (type, key, data)
    SELECT 'task.held', task, jsonb_build_object('task', task) || %(data)s::text::jsonb
    FROM held, substr(name, {len(RESTORE) + 1}) task
""")
_TASKS_UNDER_WAY = Statement("""
    SELECT DISTINCT task FROM unnest(
        '{pending,awaiting_review,running,outcome_unknown,failed}'::text[]
    ) wanted(name), LATERAL (
        SELECT DISTINCT task FROM {schema}.operations
        WHERE state = wanted.name COLLATE "C" AND state <> 'succeeded' AND parent IS NULL
    ) found
""")


def fields(witness: Witness | None) -> dict[str, str | int | None]:
    """The parameters of `STANDS`."""
    return {"witness": witness and witness.key, "witness_attempt": witness and witness.attempt}


def fate(executor: Executor, witness: Witness) -> Fate:
    [(stands, is_explained)] = executor.run(_FATE, at=witness.at, **fields(witness))
    return Fate.STANDS if stands else Fate.EXPLAINED if is_explained else Fate.LOST


def is_under_way(executor: Executor) -> bool:
    """Whether a restore that is not one transaction has yet to fill the tables."""
    return bool(executor.run(_IS_UNDER_WAY)[0][0])


def tasks_under_way(executor: Executor) -> list[str]:
    return [task for (task,) in executor.run(_TASKS_UNDER_WAY)]


def hold(executor: Executor, tasks: list[str]) -> None:
    executor.run(_HOLD, tasks=tasks, data=json.dumps({"reason": "restore"}))
