"""Workflows: sleeps and signals, undoing, the state `aborted`, and the function `signal`."""

from alembic import op

revision = "0014"
down_revision = "0013"

_TABLES = """
ALTER TABLE operations
    ADD COLUMN waits_for text,
    ADD COLUMN undoing text,
    ADD COLUMN role text,
    ADD COLUMN raised text,
    ADD COLUMN is_passed boolean NOT NULL DEFAULT false,
    ADD COLUMN is_concurrent boolean NOT NULL DEFAULT false;

CREATE TABLE waits (
    key text COLLATE "C",
    kind text,
    name text COLLATE "C",
    begun_at timestamptz,
    wakes_at timestamptz,
    ran_out boolean NOT NULL DEFAULT false,
    signalled_at timestamptz,
    signalled_by text,
    data_type text,
    data text,
    PRIMARY KEY (key, kind, name)
);

CREATE OR REPLACE FUNCTION check_operation_transition() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.state = OLD.state OR NEW.state = ANY (CASE OLD.state
        WHEN 'pending' THEN
            '{awaiting_review,running,cancelled,expired,outcome_unknown,succeeded,failed,aborted}'
        WHEN 'awaiting_review' THEN '{pending,denied,expired,cancelled}'
        WHEN 'running' THEN '{succeeded,failed,pending,outcome_unknown,cancelled,aborted}'
        WHEN 'outcome_unknown' THEN '{succeeded,failed,pending,aborted}'
        WHEN 'failed' THEN '{pending,succeeded}'
        ELSE '{}'::text[]
    END) AND NOT (NEW.maybe_applied AND NEW.state IN ('denied', 'expired', 'cancelled'))
    THEN
        IF OLD.undoing IS NULL AND OLD.waits_for IS NULL AND NOT OLD.is_passed
            OR NEW.state = OLD.state
        THEN
            RETURN NEW;
        END IF;
        -- The first release would go on past a wait, end a workflow without its undos, or run a
        -- step that the body has gone past. Its claims have no dot.
        IF (CASE
            WHEN OLD.is_passed THEN NEW.state <> 'pending'
            WHEN NEW.state = 'running' THEN strpos(NEW.claim, '.') > 0
            WHEN NEW.state IN ('succeeded', 'failed') THEN OLD.undoing IS NULL
            WHEN NEW.state IN ('denied', 'expired', 'cancelled') THEN
                NOT EXISTS (SELECT FROM "{schema}".operations WHERE parent = OLD.key)
            ELSE true
        END) THEN
            RETURN NEW;
        END IF;
    END IF;
    RAISE check_violation USING MESSAGE =
        'this operation cannot go from ' || OLD.state || ' to ' || NEW.state;
END $$;
"""

# The lock on the operation orders a signal against the attempt that begins or ends its wait.
_DELIVER = """
CREATE FUNCTION deliver_signal(key text, name text, data_type text, data text, sender text)
RETURNS text LANGUAGE plpgsql SET search_path = "{schema}", pg_temp AS $$
#variable_conflict use_variable
DECLARE
    it record;
    wait record;
BEGIN
    SELECT o.task, o.task_id, o.state, o.parent, o.policy, o.undoing, o.waits_for, o.due_at,
        o.arguments IS NOT NULL AS is_kept
    INTO it FROM operations o WHERE o.key = key FOR NO KEY UPDATE;
    IF NOT FOUND THEN RETURN 'not_found'; END IF;
    IF it.parent IS NOT NULL OR strpos(it.policy, '"effect":"steps"') = 0 THEN
        RETURN 'no_workflow';
    END IF;
    SELECT w.begun_at, w.signalled_at, w.ran_out OR w.wakes_at <= clock() AS is_over INTO wait
    FROM waits w WHERE w.key = key AND w.kind = 'signal' AND w.name = name FOR UPDATE;
    IF wait.signalled_at IS NOT NULL THEN RETURN 'repeated'; END IF;
    -- One that has failed may be retried, and would then wait for a signal that it had refused.
    IF it.state NOT IN ('pending', 'awaiting_review', 'running', 'outcome_unknown', 'failed')
        OR NOT it.is_kept
    THEN
        RETURN it.state;
    END IF;
    IF it.undoing IS NOT NULL THEN RETURN 'undoing'; END IF;
    INSERT INTO events (type, key, data) VALUES (
        CASE WHEN wait.is_over THEN 'operation.late_signal' ELSE 'operation.signalled' END,
        key, jsonb_build_object('task', it.task, 'name', name, 'by', sender)
    );
    IF wait.is_over THEN RETURN 'late'; END IF;
    INSERT INTO waits (key, kind, name, signalled_at, signalled_by, data_type, data)
    VALUES (key, 'signal', name, clock(), sender, data_type, data)
    ON CONFLICT ON CONSTRAINT waits_pkey DO UPDATE
        SET signalled_at = clock(), signalled_by = sender, data_type = data_type, data = data;
    IF (wait.begun_at IS NOT NULL AND it.state = 'pending' AND it.waits_for <> ''
        AND it.due_at > clock()) IS NOT TRUE
    THEN
        RETURN 'kept';
    END IF;
    UPDATE operations o SET due_at = clock(), updated_at = clock() WHERE o.key = key;
    UPDATE outbox m SET state = 'due', since = clock()
    WHERE m.key = key AND m.task_id = it.task_id COLLATE "C";
    RETURN 'woke';
END $$;
"""

_SIGNAL = """
CREATE FUNCTION signal(
    key text, name text, data jsonb DEFAULT NULL, max_result_bytes bigint DEFAULT 1048576
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = "{schema}", pg_temp AS $$
DECLARE
    problem text := coalesce(
        'InvalidKey: ' || problem_with_key(key),
        'InvalidCall: ' || replace(problem_with_key(name), ' key ', ' name '),
        'InvalidCall: ' || replace(replace(
            problem_with_arguments(jsonb_build_array(data), '{}', max_result_bytes, 100),
            'arguments', 'data'), 'max_argument_bytes', 'max_result_bytes')
    );
    outcome text;
BEGIN
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = problem;
    END IF;
    outcome := deliver_signal(key, name, 'application/json', coalesce(data, 'null')::text, NULL);
    CASE outcome
        WHEN 'woke' THEN PERFORM pg_notify('{schema}', '');
        WHEN 'kept', 'repeated', 'late' THEN NULL;
        WHEN 'not_found' THEN RAISE no_data_found USING MESSAGE =
            'NotFound: No operation has the key ' || to_json(key) || '.';
        WHEN 'no_workflow' THEN RAISE invalid_parameter_value USING MESSAGE =
            'InvalidCall: ' || to_json(key) || ' is no call of an effect="steps" task.';
        ELSE RAISE object_not_in_prerequisite_state USING MESSAGE = 'StaleDecision: '
            || to_json(key) || CASE outcome WHEN 'undoing' THEN ' is being undone'
                ELSE ' has ended ' || outcome END || ', so it takes no signal.';
    END CASE;
    RETURN outcome IN ('woke', 'kept');
END $$;
REVOKE EXECUTE ON FUNCTION signal FROM PUBLIC;
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_TABLES, _DELIVER, _SIGNAL):
        op.get_bind().exec_driver_sql(script.replace("{schema}", str(schema)))
