"""Todos, their runs, and each run's evidence, output and verdict."""

from alembic import op

revision = "0002"
down_revision = "0001"

_TODOS = """
CREATE TABLE todos (
    id text COLLATE "C" PRIMARY KEY,
    position bigserial,
    key text COLLATE "C" NOT NULL UNIQUE,
    title text NOT NULL,
    pipeline text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    request text NOT NULL,
    follows text COLLATE "C",
    follow_up text COLLATE "C",
    created_at timestamptz NOT NULL DEFAULT clock(),
    updated_at timestamptz NOT NULL DEFAULT clock()
);
CREATE INDEX todos_in_order ON todos (position);
CREATE INDEX todos_by_state ON todos (state, position);

CREATE TABLE comments (
    id bigserial PRIMARY KEY,
    todo_id text COLLATE "C" NOT NULL REFERENCES todos,
    text text NOT NULL,
    at timestamptz NOT NULL DEFAULT clock()
);
CREATE INDEX comments_by_todo ON comments (todo_id);
"""

_RUNS = """
CREATE TABLE runs (
    id text COLLATE "C" PRIMARY KEY,
    todo_id text COLLATE "C" NOT NULL REFERENCES todos,
    number integer NOT NULL,
    round integer NOT NULL DEFAULT 1,
    stage text NOT NULL DEFAULT 'prepare'
        CHECK (stage IN ('prepare', 'plan', 'review', 'work', 'validate')),
    steps text[] NOT NULL DEFAULT '{}',
    queue text,
    feedback text NOT NULL,
    plan text,
    plan_feedback text NOT NULL DEFAULT '',
    review_version integer,
    approved_by text,
    branch text,
    base_commit text,
    start_commit text,
    head_commit text,
    turned_away text,
    resends integer NOT NULL DEFAULT 0,
    sent_at timestamptz NOT NULL DEFAULT clock(),
    started_at timestamptz NOT NULL DEFAULT clock(),
    ended_at timestamptz,
    UNIQUE (todo_id, number)
);
CREATE UNIQUE INDEX runs_one_live ON runs (todo_id) WHERE ended_at IS NULL;

CREATE TABLE evidence (
    id bigserial PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL REFERENCES runs,
    round integer NOT NULL,
    step text COLLATE "C" NOT NULL,
    attempt integer NOT NULL,
    started_at timestamptz NOT NULL,
    ended_at timestamptz NOT NULL,
    findings text NOT NULL,
    UNIQUE (run_id, round, step, attempt)
);

CREATE TABLE verdicts (
    run_id text COLLATE "C" PRIMARY KEY REFERENCES runs,
    passed boolean NOT NULL,
    notes text NOT NULL
);

CREATE TABLE run_output (
    id bigserial PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL REFERENCES runs,
    step text NOT NULL,
    text text NOT NULL
);
CREATE INDEX run_output_by_run ON run_output (run_id, id);
"""

_GUARDS = """
CREATE FUNCTION check_todo_transition() RETURNS trigger LANGUAGE plpgsql
SET search_path FROM CURRENT AS $$
DECLARE
    was text := CASE WHEN TG_OP = 'UPDATE' THEN OLD.state ELSE 'nothing' END;
BEGIN
    IF NEW.state <> was AND NEW.state <> ALL (CASE was
        WHEN 'nothing' THEN '{open,running}'
        WHEN 'open' THEN '{running,cancelled}'
        WHEN 'running' THEN '{awaiting_review,done,failed,cancelled}'
        WHEN 'awaiting_review' THEN '{running,denied,expired,cancelled}'
        ELSE '{}'::text[]
    END) THEN
        RAISE check_violation USING MESSAGE =
            'a todo cannot go from ' || was || ' to ' || NEW.state;
    END IF;
    IF NEW.state = 'done' AND NOT EXISTS (
        SELECT FROM runs JOIN verdicts ON run_id = runs.id WHERE todo_id = NEW.id AND passed
    ) THEN
        RAISE check_violation USING MESSAGE = 'a todo cannot be done without a passing verdict';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER check_transition BEFORE INSERT OR UPDATE OF state ON todos
    FOR EACH ROW EXECUTE FUNCTION check_todo_transition();

CREATE FUNCTION check_verdict() RETURNS trigger LANGUAGE plpgsql
SET search_path FROM CURRENT AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM evidence WHERE run_id = NEW.run_id AND step = 'verifier') THEN
        RAISE check_violation USING MESSAGE = 'no verdict passes without a verifier''s evidence';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER check_verdict BEFORE INSERT ON verdicts
    FOR EACH ROW WHEN (NEW.passed) EXECUTE FUNCTION check_verdict();

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE check_violation USING MESSAGE = 'the table ' || TG_TABLE_NAME || ' is append-only';
END $$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE ON evidence
    FOR EACH ROW EXECUTE FUNCTION refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE ON verdicts
    FOR EACH ROW EXECUTE FUNCTION refuse_change();
"""


def upgrade() -> None:
    for script in (_TODOS, _RUNS, _GUARDS):
        op.get_bind().exec_driver_sql(script)
