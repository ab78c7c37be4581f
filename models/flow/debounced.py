"""The runs of a debounced subject. The latest has the subject as its `plain_key`."""

from ..operations import RECORD, Record
from ..outbox_writes import DELETE_MESSAGE, put_off
from ..postgres.statement import NOW, WAKE_RELAYS, Executor, Statement, after
from ..transitions import NewOperation

_LOCK_LATEST = Statement(
    f"SELECT {RECORD} FROM {{schema}}.operations WHERE plain_key = %(subject)s::text FOR UPDATE"
)
_KEY_OF_CALLER = Statement("SELECT key FROM {schema}.duplicates WHERE task_id = %(task_id)s::text")
_SUPERSEDE = Statement("UPDATE {schema}.operations SET plain_key = NULL WHERE key = %(key)s::text")
_MERGE = Statement(f"""
    WITH merged AS (
        UPDATE {{schema}}.operations SET digests = %(digests)s::text,
            arguments_type = %(body_type)s::text, arguments = %(body)s::text,
            lane = %(concurrency_key)s::text, revision = revision + 1, updated_at = {NOW},
            overruled = true,  -- its first caller's expiry or revoke does not speak for the others
            due_at = greatest(
                least({after("%(quiet)s::float8")},
                    created_at + make_interval(secs => %(longest)s::float8)),
                {after("%(delay)s::float8")}, %(not_before)s::text::timestamptz
            )
        WHERE key = %(key)s::text RETURNING *
    ), redirected AS ({put_off("merged")})
    SELECT {RECORD}, {WAKE_RELAYS}::text FROM merged
""")
_TAKE_BACK = Statement(f"""
    WITH unbound AS (
        DELETE FROM {{schema}}.operations WHERE key = %(key)s::text AND task_id = %(task_id)s::text
            AND digests IS NULL AND fingerprint IS NULL AND state IS NOT DISTINCT FROM 'pending'
    ) {DELETE_MESSAGE}
""")


def lock_latest(transaction: Executor, subject: str) -> Record | None:
    return next(map(Record.of, transaction.run(_LOCK_LATEST, subject=subject)), None)


def key_of_caller(executor: Executor, task_id: str) -> str | None:
    return next((key for (key,) in executor.run(_KEY_OF_CALLER, task_id=task_id)), None)


def supersede(transaction: Executor, locked: Record) -> None:
    transaction.run(_SUPERSEDE, key=locked.key)


def merge(
    transaction: Executor, locked: Record, call: NewOperation, quiet: float, longest: float
) -> Record:
    """The run takes the call's arguments, and is put off."""
    rows = transaction.run(
        _MERGE,
        key=locked.key,
        digests=call.digests,
        concurrency_key=call.concurrency_key,
        delay=call.delay,
        not_before=call.not_before,
        may_stay=locked.is_due and locked.concurrency_key == call.concurrency_key,
        quiet=quiet,
        longest=longest,
        **call.message.fields(),
    )
    return Record.of(rows[0])


def take_back(transaction: Executor, key: str, task_id: str) -> None:
    """What a sender without the task's code has recorded under the subject itself."""
    transaction.run(_TAKE_BACK, key=key, task_id=task_id)
