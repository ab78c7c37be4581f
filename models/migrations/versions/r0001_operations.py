"""Operations, the outbox, events, subscriptions and reviews."""

from alembic import op

revision = "0001"
down_revision = None

_BASICS = """
CREATE FUNCTION clock() RETURNS timestamptz LANGUAGE sql STABLE AS 'SELECT statement_timestamp()';

CREATE TABLE installation (id text PRIMARY KEY);
INSERT INTO installation VALUES (gen_random_uuid());

CREATE TABLE turns (
    chore text PRIMARY KEY,
    worker text NOT NULL,
    taken_at timestamptz NOT NULL
);
"""

_OPERATIONS = """
CREATE TABLE operations (
    id bigserial,
    key text COLLATE "C" PRIMARY KEY,
    task text COLLATE "C" NOT NULL,
    task_id text NOT NULL,
    parent text COLLATE "C",
    fingerprint text,
    state text COLLATE "C" NOT NULL,
    revision integer NOT NULL DEFAULT 1,
    attempt integer NOT NULL DEFAULT 0,
    retries integer NOT NULL DEFAULT 0,
    generation integer NOT NULL DEFAULT 0,
    claim text,
    policy text,
    maybe_applied boolean NOT NULL DEFAULT false,
    in_doubt boolean NOT NULL DEFAULT false,
    cancel_requested boolean NOT NULL DEFAULT false,
    overruled boolean NOT NULL DEFAULT false,
    has_waiters boolean NOT NULL DEFAULT false,
    lane text COLLATE "C",
    lane_limit integer,
    slot integer,
    due_at timestamptz,
    alive_until timestamptz,
    window_from timestamptz,
    unknown_since timestamptz,
    arguments_type text,
    arguments text,
    result_type text,
    result text,
    error text,
    created_at timestamptz NOT NULL DEFAULT clock(),
    updated_at timestamptz NOT NULL DEFAULT clock()
);
CREATE INDEX operations_in_order ON operations (id);
CREATE INDEX operations_by_task ON operations (task, id);
CREATE INDEX operations_by_state ON operations (state, id) WHERE state <> 'succeeded';
CREATE INDEX operations_by_parent ON operations (parent) WHERE parent IS NOT NULL;
CREATE INDEX operations_in_lane ON operations (lane, id)
    WHERE lane IS NOT NULL AND due_at IS NOT NULL;
CREATE UNIQUE INDEX operations_one_per_slot ON operations (lane, slot) WHERE slot IS NOT NULL;

CREATE FUNCTION check_operation_transition() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.state = OLD.state OR NEW.state = ANY (CASE OLD.state
        WHEN 'pending'
            THEN '{awaiting_review,running,cancelled,expired,outcome_unknown,succeeded,failed}'
        WHEN 'awaiting_review' THEN '{pending,denied,expired,cancelled}'
        WHEN 'running' THEN '{succeeded,failed,pending,outcome_unknown,cancelled}'
        WHEN 'outcome_unknown' THEN '{succeeded,failed,pending}'
        WHEN 'failed' THEN '{pending,succeeded}'
        ELSE '{}'::text[]
    END) AND NOT (NEW.maybe_applied AND NEW.state IN ('denied', 'expired', 'cancelled')) THEN
        RETURN NEW;
    END IF;
    RAISE check_violation USING MESSAGE =
        'this operation cannot go from ' || OLD.state || ' to ' || NEW.state;
END $$;
CREATE TRIGGER check_transition BEFORE UPDATE OF state ON operations
    FOR EACH ROW EXECUTE FUNCTION check_operation_transition();
"""

_OUTBOX = """
CREATE TABLE outbox (
    id bigserial PRIMARY KEY,
    key text COLLATE "C",
    task text NOT NULL,
    task_id text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    since timestamptz NOT NULL DEFAULT clock(),
    revision integer NOT NULL DEFAULT 1,
    resends integer NOT NULL DEFAULT 0,
    failures integer NOT NULL DEFAULT 0,
    queue text,
    epoch text,
    error text,
    envelope text NOT NULL,
    body_type text NOT NULL,
    body text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock()
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
CREATE UNIQUE INDEX outbox_one_per_caller ON outbox (key, task_id);
CREATE INDEX outbox_by_state ON outbox (state, since, (id + 0));
"""

_EVENTS = """
CREATE SEQUENCE event_arrivals START 4611686018427387904;
CREATE SEQUENCE event_cursors;
CREATE TABLE events (
    position bigint PRIMARY KEY DEFAULT nextval('event_arrivals'),
    type text NOT NULL,
    key text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL DEFAULT clock(),
    data jsonb NOT NULL DEFAULT '{}'
);
CREATE INDEX events_by_key ON events (key);
CREATE INDEX events_late_results ON events (at) WHERE type = 'operation.late_result';

CREATE FUNCTION number_events(most integer) RETURNS integer LANGUAGE plpgsql
SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    arrivals bigint[];
    places tid[];
    first_cursor bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM events WHERE position >= 4611686018427387904) THEN
        RETURN 0;
    END IF;
    -- Held until the commit, so cursors become visible in their own order.
    PERFORM pg_advisory_xact_lock('events'::regclass::oid::bigint);
    SELECT coalesce(array_agg(position ORDER BY position), '{}'), array_agg(place)
    INTO arrivals, places FROM (
        SELECT position, ctid AS place FROM events WHERE position >= 4611686018427387904
        ORDER BY position LIMIT most FOR UPDATE SKIP LOCKED
    ) oldest;
    IF cardinality(arrivals) > 0 THEN
        first_cursor := nextval('event_cursors');
        PERFORM setval('event_cursors', first_cursor + cardinality(arrivals) - 1);
        UPDATE events SET position = first_cursor + width_bucket(position, arrivals) - 1
        WHERE ctid = ANY (places);
    END IF;
    RETURN cardinality(arrivals);
END $$;

CREATE TABLE subscriptions (
    type text,
    task text,
    position bigint NOT NULL,
    in_worker_code boolean NOT NULL,
    PRIMARY KEY (type, task)
);
"""

_REVIEWS = """
CREATE TABLE reviews (
    key text COLLATE "C",
    version integer,
    kind text NOT NULL,
    state text NOT NULL
        CHECK (state IN ('open', 'approved', 'denied', 'superseded', 'expired')),
    subject text NOT NULL,
    decided_by text,
    reason text,
    opened_at timestamptz NOT NULL DEFAULT clock(),
    expires_at timestamptz,
    decided_at timestamptz,
    PRIMARY KEY (key, version)
);
CREATE UNIQUE INDEX reviews_one_open ON reviews (key) WHERE state = 'open';
CREATE INDEX reviews_in_order ON reviews (opened_at);

CREATE TABLE review_tokens (
    digest text PRIMARY KEY,
    key text COLLATE "C" NOT NULL,
    version integer NOT NULL,
    decision text NOT NULL CHECK (decision IN ('approved', 'denied')),
    FOREIGN KEY (key, version) REFERENCES reviews ON DELETE CASCADE
);
CREATE INDEX review_tokens_by_review ON review_tokens (key, version);
"""


def upgrade() -> None:
    for script in (_BASICS, _OPERATIONS, _OUTBOX, _EVENTS, _REVIEWS):
        op.get_bind().exec_driver_sql(script)
