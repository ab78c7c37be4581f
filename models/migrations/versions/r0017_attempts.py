"""Keeps how each attempt ended, and lets operations be searched and charted.

It reads and rewrites no existing row. The sweeper indexes what is stored, a little at a time.
"""

from alembic import op

revision = "0017"
down_revision = "0016"

_ATTEMPTS = """
CREATE TABLE attempt_endings (
    key text COLLATE "C",
    attempt integer,
    is_reconcile boolean,
    ending text,
    worker text,
    started_at timestamptz,
    ended_at timestamptz NOT NULL DEFAULT clock(),
    error text,
    traceback text,
    claim text,
    PRIMARY KEY (key, attempt, is_reconcile, ending)
);

-- A trigger, so that `forget` and `prune` of the first release reach them too.
CREATE FUNCTION erase_attempt_endings() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = "{schema}", pg_temp SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM attempt_endings WHERE key = NEW.key;
    RETURN NEW;
END $$;
CREATE TRIGGER erase_attempt_endings BEFORE UPDATE OF arguments ON operations
    FOR EACH ROW WHEN (NEW.arguments IS NULL AND NEW.attempt > 0)
    EXECUTE FUNCTION erase_attempt_endings();
"""

_SUMMARIES = """
ALTER TABLE operations ADD COLUMN first_due_at timestamptz;

CREATE TABLE key_blocks (
    block bigint PRIMARY KEY,
    members integer NOT NULL,
    generations bigint NOT NULL,
    hashes bytea NOT NULL
);
ALTER TABLE key_blocks ALTER hashes SET STORAGE MAIN;

CREATE TABLE task_periods (
    seconds integer,
    began_at timestamptz,
    task text COLLATE "C",
    succeeded bigint NOT NULL,
    failed bigint NOT NULL,
    unknown bigint NOT NULL,
    retried bigint NOT NULL,
    waits bigint NOT NULL,
    waited float8 NOT NULL,
    longest_wait float8,
    runs bigint NOT NULL,
    ran float8 NOT NULL,
    longest_run float8,
    PRIMARY KEY (seconds, began_at, task)
) WITH (fillfactor = 70);

CREATE TABLE summary_cursor (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    position bigint NOT NULL,
    unindexed_blocks bigint NOT NULL
);
INSERT INTO summary_cursor (position, unindexed_blocks) SELECT
    coalesce((SELECT position FROM last_cursor), 0),
    coalesce((SELECT max(id) / 256 + 1 FROM operations), 0);
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_ATTEMPTS.format(schema=schema), _SUMMARIES):
        op.get_bind().exec_driver_sql(script)
