"""Joins: counts of operations by state, which the operations' own moves keep right."""

from alembic import op

revision = "0010"
down_revision = "0009"

_TABLES = """
ALTER TABLE operations ADD COLUMN is_joined boolean NOT NULL DEFAULT false;

CREATE TABLE joins (
    id text COLLATE "C" PRIMARY KEY,
    kind text COLLATE "C" NOT NULL,
    payload text,
    digest text,
    size bigint,
    follower text COLLATE "C",
    created_at timestamptz NOT NULL DEFAULT clock(),
    closed_at timestamptz,
    failed_at timestamptz,
    fired_at timestamptz,
    erased_at timestamptz
);
CREATE INDEX joins_in_order ON joins (kind, created_at, id);
CREATE INDEX joins_waiting ON joins (id) WHERE payload IS NOT NULL;

CREATE TABLE join_members (
    join_id text COLLATE "C",
    place bigint,
    key text COLLATE "C" NOT NULL,
    PRIMARY KEY (join_id, place)
);
CREATE INDEX join_members_by_key ON join_members (key);

-- Random ids spread new rows over the index, where they take the room of the folded ones.
CREATE TABLE join_changes (
    join_id text COLLATE "C",
    id uuid DEFAULT gen_random_uuid(),
    counts jsonb NOT NULL,
    PRIMARY KEY (join_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
    vacuum_truncate = false);

CREATE TABLE join_counts (
    join_id text COLLATE "C" PRIMARY KEY,
    counts jsonb NOT NULL,
    revision bigint NOT NULL DEFAULT 1,
    changed_at timestamptz NOT NULL DEFAULT clock(),
    due_at timestamptz
);
CREATE INDEX join_counts_due ON join_counts (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX join_counts_unfinished ON join_counts (join_id)
    WHERE counts ?| ARRAY['pending', 'awaiting_review', 'running', 'outcome_unknown'];

-- Milliseconds since 1970. A sequence, because reading one conflicts with no transaction.
CREATE SEQUENCE joins_watched_until;
"""

# It runs with its owner's rights, so that the first release's workers need no new ones.
_TRIGGER = """
CREATE FUNCTION count_in_joins() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = "{schema}", pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    INSERT INTO join_changes (join_id, counts)
    SELECT join_id, jsonb_build_object(OLD.state, -1, NEW.state, 1)
    FROM join_members WHERE key = NEW.key AND NEW.state <> OLD.state;
    IF NOT FOUND OR NEW.state IN ('pending', 'awaiting_review', 'running', 'outcome_unknown') THEN
        RETURN NULL;
    END IF;
    -- Commits that notify go one at a time, so none does while a worker is looking anyway.
    IF (SELECT last_value FROM joins_watched_until)
            - extract(epoch FROM clock_timestamp()) * 1000 NOT BETWEEN 0 AND 1000
        -- A person's decision may be part of a two-phase commit, which cannot notify.
        AND (OLD.state = 'running' OR current_setting('max_prepared_transactions') = '0')
    THEN
        PERFORM pg_notify(TG_TABLE_SCHEMA, 'joins');
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER count_in_joins AFTER UPDATE OF state ON operations
    FOR EACH ROW WHEN (NEW.is_joined) EXECUTE FUNCTION count_in_joins();
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_TABLES, _TRIGGER.format(schema=schema)):
        op.get_bind().exec_driver_sql(script)
