"""What chords need of joins, beyond what groups do."""

from .payload import Payload
from .postgres.statement import Executor, Statement
from .states import ENDED_STATES, State

_FAILED = ", ".join(f"'{state}'" for state in sorted(ENDED_STATES - {State.SUCCEEDED}))
_IS_WAITING = "id = %(id)s::text AND fired_at IS NULL AND erased_at IS NULL"

_GROW = Statement(
    f"UPDATE {{schema}}.joins SET size = size + 1 WHERE {_IS_WAITING} RETURNING size - 1"
)
_LOCK_UNFAILED = Statement(
    f"SELECT payload FROM {{schema}}.joins WHERE {_IS_WAITING} AND failed_at IS NULL FOR UPDATE"
)
_CULPRIT = Statement(f"""
    SELECT m.key FROM {{schema}}.join_members m, LATERAL (
        SELECT state FROM {{schema}}.operations WHERE key = m.key OFFSET 0
    ) o
    WHERE join_id = %(id)s::text AND o.state IN ({_FAILED}) ORDER BY place LIMIT 1
""")
# The state matters too: a member may have given way to a new one since the counts were read.
_WITHOUT_RESULT = Statement("""
    SELECT 1 FROM {schema}.join_members m, LATERAL (
        SELECT FROM {schema}.operations WHERE key = m.key AND (
            state <> 'succeeded'
            OR CASE WHEN result_type = %(type)s::text THEN starts_with(result, %(text)s::text) END
        ) OFFSET 0
    ) o
    WHERE join_id = %(id)s::text LIMIT 1
""")


def grow(executor: Executor, id_: str) -> int | None:
    """The new place, or None if the join has fired."""
    rows = executor.run(_GROW, id=id_)
    return int(rows[0][0]) if rows else None


def lock_unfailed(transaction: Executor, id_: str) -> str | None:
    """Its payload, unless it has fired or failed."""
    rows = transaction.run(_LOCK_UNFAILED, id=id_)
    return rows[0][0] if rows else None


def lacks_a_result(executor: Executor, id_: str, prefix: Payload) -> bool:
    """Whether some member has no receipt, or one that begins so."""
    content_type, text = prefix
    return bool(executor.run(_WITHOUT_RESULT, id=id_, type=content_type, text=text))


def culprit(executor: Executor, id_: str) -> str | None:
    """The key of a member that has ended without succeeding."""
    rows = executor.run(_CULPRIT, id=id_)
    return str(rows[0][0]) if rows else None
