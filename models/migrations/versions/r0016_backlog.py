"""Lets todos wait for one another, carry their own terms, and land."""

from alembic import op

revision = "0016"
down_revision = "0015"

# The new terms stay out of `request`, in which the first release takes no unknown name.
_TABLES = """
ALTER TABLE todos
    ADD terms text, ADD hidden_tests text, ADD predecessors text[], ADD rejudging text;
ALTER TABLE runs
    ADD admitted boolean NOT NULL DEFAULT false,
    ADD fenced boolean NOT NULL DEFAULT false,
    ADD adopts boolean NOT NULL DEFAULT false,
    ADD lands_on text,
    ADD held_verdict text,
    ADD cancelled_by text,
    DROP CONSTRAINT runs_stage_check,
    ADD CONSTRAINT runs_stage_check
        CHECK (stage IN ('prepare', 'queued', 'plan', 'review', 'work', 'validate', 'land')),
    ADD CONSTRAINT landing_ends_with_its_outcome CHECK (ended_at IS NULL OR held_verdict IS NULL);
ALTER TABLE evidence ADD definition text;
ALTER TABLE verdicts ADD knows_terms boolean NOT NULL DEFAULT false;

CREATE TABLE baselines (
    key text COLLATE "C" PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    round integer NOT NULL,
    attempt integer NOT NULL,
    begun_at timestamptz NOT NULL DEFAULT clock()
);
"""

# In triggers, so that the first release's follow-ups and erasures are right too.
_TERMS = """
CREATE FUNCTION inherit_terms() RETURNS trigger LANGUAGE plpgsql
SET search_path = "{schema}", pg_temp AS $$
BEGIN
    SELECT terms, hidden_tests, predecessors INTO NEW.terms, NEW.hidden_tests, NEW.predecessors
    FROM todos WHERE key = NEW.follows;
    RETURN NEW;
END $$;
CREATE TRIGGER inherit_terms BEFORE INSERT ON todos
    FOR EACH ROW WHEN (NEW.follows IS NOT NULL) EXECUTE FUNCTION inherit_terms();

CREATE FUNCTION keep_terms() RETURNS trigger LANGUAGE plpgsql
SET search_path = "{schema}", pg_temp AS $$
BEGIN
    IF OLD.erased_at IS NULL AND NEW.erased_at IS NOT NULL
        AND OLD.state NOT IN ('open', 'running', 'awaiting_review')
    THEN
        NEW.terms := NULL;
        NEW.hidden_tests := NULL;
        NEW.rejudging := NULL;
        OLD.terms := NULL;
        OLD.hidden_tests := NULL;
        OLD.rejudging := NULL;
        OLD.title := NEW.title;
        OLD.request := NEW.request;
        OLD.erased_at := NEW.erased_at;
    ELSIF OLD.rejudging IS NULL AND OLD.follows IS NOT NULL AND OLD.state = 'open'
        AND NOT EXISTS (SELECT FROM runs WHERE todo_id = OLD.id)
    THEN
        OLD.rejudging := NEW.rejudging;
    END IF;
    IF (NEW.key, NEW.title, NEW.pipeline, NEW.request, NEW.follows, NEW.erased_at, NEW.terms,
        NEW.hidden_tests, NEW.predecessors, NEW.rejudging) IS DISTINCT FROM
       (OLD.key, OLD.title, OLD.pipeline, OLD.request, OLD.follows, OLD.erased_at, OLD.terms,
        OLD.hidden_tests, OLD.predecessors, OLD.rejudging)
    THEN
        RAISE check_violation USING MESSAGE = 'a todo''s terms cannot change once it is recorded';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER keep_terms BEFORE UPDATE OF key, title, pipeline, request, follows, erased_at,
    terms, hidden_tests, predecessors, rejudging ON todos
    FOR EACH ROW EXECUTE FUNCTION keep_terms();
"""

_FENCE = """
CREATE FUNCTION fence_run() RETURNS trigger LANGUAGE plpgsql
SET search_path = "{schema}", pg_temp AS $$
BEGIN
    NEW.fenced := NEW.fenced
        OR EXISTS (SELECT FROM runs WHERE todo_id = NEW.todo_id AND fenced)
        OR EXISTS (
            SELECT FROM todos
            WHERE id = NEW.todo_id AND num_nonnulls(terms, predecessors, rejudging) > 0
        );
    RETURN NEW;
END $$;
CREATE TRIGGER fence_run BEFORE INSERT ON runs FOR EACH ROW EXECUTE FUNCTION fence_run();

CREATE FUNCTION refuse_if_fenced() RETURNS trigger LANGUAGE plpgsql
SET search_path = "{schema}", pg_temp AS $$
BEGIN
    IF (SELECT fenced FROM runs WHERE id = NEW.run_id) THEN
        RAISE check_violation USING MESSAGE =
            'this todo has terms that this worker does not know: upgrade Onceproof on it';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER check_fence BEFORE INSERT ON evidence
    FOR EACH ROW WHEN (NEW.definition IS NULL) EXECUTE FUNCTION refuse_if_fenced();
CREATE TRIGGER check_fence BEFORE INSERT ON verdicts
    FOR EACH ROW WHEN (NEW.passed AND NOT NEW.knows_terms) EXECUTE FUNCTION refuse_if_fenced();
"""


def upgrade() -> None:
    schema = str(op.get_context().version_table_schema)
    for script in (_TABLES, _TERMS, _FENCE):
        op.get_bind().exec_driver_sql(script.replace("{schema}", schema))
