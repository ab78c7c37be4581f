"""Sequences that survive logical replication, and subscriptions that end."""

from alembic import op

revision = "0005"
down_revision = "0004"

# More than there can be sessions, so no race among them carries a sequence across it.
_GAP = 10_000
_PROVISIONAL = 2**62
_SEQUENCES = (
    ("operations_id_seq", "operations", "id", 1),
    ("outbox_id_seq", "outbox", "id", 1),
    ("event_arrivals", "events", "position", _PROVISIONAL),
    ("todos_position_seq", "todos", "position", 1),
    ("comments_id_seq", "comments", "id", 1),
    ("evidence_id_seq", "evidence", "id", 1),
    ("run_output_id_seq", "run_output", "id", 1),
)

_CATCH_UP_ONE = """
    top := (SELECT max({column}) FROM {table});
    IF (SELECT last_value FROM {sequence}) < greatest(top, {start} + {gap}) THEN
        BEGIN
            PERFORM pg_advisory_xact_lock('{sequence}'::regclass::oid::bigint);
            PERFORM setval('{sequence}', greatest(top, last_value) + {gap}) FROM {sequence}
            WHERE last_value < greatest(top, {start} + {gap});
            -- Rolling back frees the lock at once, and does not undo setval.
            RAISE raise_exception;
        EXCEPTION WHEN raise_exception THEN
            NULL;
        END;
    END IF;
"""
# These run with their owner's rights, so that workers and senders need no new ones.
_AS_OWNER = 'SECURITY DEFINER SET search_path = "{schema}", pg_temp SET enable_seqscan = off'
_CATCH_UP = """
CREATE FUNCTION catch_up_sequences() RETURNS boolean LANGUAGE plpgsql {as_owner} SET jit = off AS $$
DECLARE
    top bigint;
BEGIN
    {each}
    RETURN true;
END $$;
"""
_DEFAULT = """
ALTER TABLE {table} ALTER {column} SET DEFAULT CASE
    WHEN nextval('{sequence}') > {start} + {gap} THEN currval('{sequence}')
    WHEN catch_up_sequences() THEN nextval('{sequence}')
END;
"""

_CURSORS = """
CREATE TABLE last_cursor (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    position bigint NOT NULL
);
INSERT INTO last_cursor (position) SELECT max(position) FROM (
    SELECT last_value AS position FROM event_cursors WHERE is_called
    UNION ALL SELECT max(position) FROM events WHERE position < {provisional}
    UNION ALL SELECT position FROM subscriptions
) given HAVING max(position) > 0;

CREATE OR REPLACE FUNCTION number_events(most integer) RETURNS integer LANGUAGE plpgsql
{as_owner} SET jit = off AS $$
DECLARE
    arrivals bigint[];
    places tid[];
    first_cursor bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM events WHERE position >= {provisional}) THEN
        RETURN 0;
    END IF;
    -- Held until the commit, so cursors become visible in their own order.
    PERFORM pg_advisory_xact_lock('events'::regclass::oid::bigint);
    SELECT coalesce(array_agg(position ORDER BY position), ARRAY[]::bigint[]), array_agg(place)
    INTO arrivals, places FROM (
        SELECT position, ctid AS place FROM events WHERE position >= {provisional}
        ORDER BY position LIMIT most FOR UPDATE SKIP LOCKED
    ) oldest;
    IF cardinality(arrivals) > 0 THEN
        -- The sequence is ahead after a rollback, and the table after a move.
        first_cursor := greatest(
            nextval('event_cursors'), (SELECT position + 1 FROM last_cursor WHERE only_row)
        );
        INSERT INTO last_cursor (position)
        VALUES (setval('event_cursors', first_cursor + cardinality(arrivals) - 1))
        ON CONFLICT (only_row) DO UPDATE SET position = excluded.position;
        UPDATE events SET position = first_cursor + width_bucket(position, arrivals) - 1
        WHERE ctid = ANY (places);
    END IF;
    RETURN cardinality(arrivals);
END $$;
"""

# A table of its own, because the first release reads every column of `subscriptions`.
_HOLDERS = """
CREATE TABLE subscription_holders (
    type text,
    task text,
    app text NOT NULL,
    started_at timestamptz NOT NULL,
    seen_at timestamptz NOT NULL,
    PRIMARY KEY (type, task)
);
"""


def _for_each_sequence(script: str) -> str:
    return "".join(
        script.format(sequence=sequence, table=table, column=column, start=start, gap=_GAP)
        for sequence, table, column, start in _SEQUENCES
    )


def upgrade() -> None:
    as_owner = _AS_OWNER.format(schema=op.get_context().version_table_schema)
    for script in (
        _CATCH_UP.format(as_owner=as_owner, each=_for_each_sequence(_CATCH_UP_ONE)),
        _for_each_sequence(_DEFAULT),
        _CURSORS.format(as_owner=as_owner, provisional=_PROVISIONAL),
        _HOLDERS,
    ):
        op.get_bind().exec_driver_sql(script)
