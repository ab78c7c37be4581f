"""Digests of a call's parameters, plain keys, provider keys of one installation, and heartbeats."""

from alembic import op

revision = "0004"
down_revision = "0003"

# For the revisions that follow too, which run in the same transaction.
# It asks for a moment at a time, so that it neither deadlocks with workers nor holds them up.
_LOCK = """
DO $$
DECLARE
    usual text := current_setting('lock_timeout');
BEGIN
    PERFORM set_config('lock_timeout', '100ms', true);
    FOR try IN 1..200 LOOP
        BEGIN
            LOCK operations, outbox, events, todos, comments, evidence, run_output;
            PERFORM set_config('lock_timeout', usual, true);
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE = 'A long transaction is using the tables of Onceproof. '
        || 'Nothing was changed: migrate again when it has ended.';
END $$;
"""

_TABLES = """
ALTER TABLE operations ADD COLUMN digests text, ADD COLUMN plain_key text COLLATE "C";
CREATE UNIQUE INDEX operations_one_per_plain_key ON operations (plain_key)
    WHERE plain_key IS NOT NULL;

CREATE TABLE heartbeats (claim text COLLATE "C" PRIMARY KEY, alive_until timestamptz NOT NULL);

CREATE FUNCTION first_generation() RETURNS integer LANGUAGE sql STABLE
SET search_path FROM CURRENT AS $$
    SELECT 1048576 + mod(
        ('x' || left(encode(sha256(convert_to(min(id), 'UTF8')), 'hex'), 15))::bit(60)::bigint,
        2145386496
    )::integer FROM installation
$$;
"""

_CHANGES_TO_ENQUEUE = {
    "due_at, arguments_type, arguments)": "due_at, arguments_type, arguments, generation)",
    "'pending', due_at, 'application/json', body)": (
        "'pending', due_at, 'application/json', body, first_generation())"
    ),
}


def upgrade() -> None:
    connection = op.get_bind()
    connection.exec_driver_sql(_LOCK)
    connection.exec_driver_sql(_TABLES)
    function = connection.exec_driver_sql("SELECT pg_get_functiondef('enqueue'::regproc)")
    source = function.scalar_one()
    for before, after in _CHANGES_TO_ENQUEUE.items():
        assert source.count(before) == 1
        source = source.replace(before, after)
    connection.exec_driver_sql(source)
