"""Lets an ended todo's text be erased. Its evidence and verdicts allow that change alone."""

from alembic import op

revision = "0006"
down_revision = "0005"

_TODOS = """
ALTER TABLE todos ADD erased_at timestamptz;
CREATE INDEX todos_to_erase ON todos (updated_at, id)
    WHERE erased_at IS NULL AND state NOT IN ('open', 'running', 'awaiting_review');
"""

# Each names what stays, so that a field which is added later is erased.
_WHAT_STAYS = """
CREATE FUNCTION erased_findings(findings text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(
            key, CASE WHEN key = 'problem' AND value <> 'null' THEN '"(erased)"' ELSE value END
        ), '{}')
        FROM jsonb_each(findings::jsonb) WHERE key IN (
            'exit_status', 'problem', 'never_began', 'delivered', 'files', 'branch', 'base_commit',
            'commit'
        )
    );
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN '{"problem": "(erased)"}';
END $$;

-- Reasons quote the steps, as do the details of checks and rules. The rest is our words, and names.
CREATE FUNCTION erased_notes(notes text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(key, CASE
            WHEN value = '[]' THEN value
            WHEN key = 'reasons' THEN '["The reasons were erased."]'
            WHEN key = 'checked' THEN (
                SELECT jsonb_agg(
                    CASE
                        WHEN line ~ '^Rule passed: .* [(]' THEN split_part(line, ' (', 1) || '.'
                        WHEN line ~ '^[0-9,]+ checks? passed: ' THEN split_part(line, ':', 1) || '.'
                        ELSE line
                    END ORDER BY place
                )
                FROM jsonb_array_elements_text(value) WITH ORDINALITY AS lines(line, place)
            )
            ELSE value
        END), '{}')
        FROM jsonb_each(notes::jsonb) WHERE key IN (
            'reasons', 'checked', 'not_checked', 'witnesses', 'already_failing', 'edited_tests'
        )
    );
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN '{"reasons": ["The reasons were erased."]}';
END $$;
"""

_GUARD = """
CREATE OR REPLACE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql
SET search_path = "{schema}", pg_temp AS $$
BEGIN
    IF TG_OP = 'UPDATE' AND TG_TABLE_NAME IN ('evidence', 'verdicts') THEN
        IF TG_TABLE_NAME = 'evidence' THEN
            OLD.findings := erased_findings(OLD.findings);
        ELSE
            OLD.notes := erased_notes(OLD.notes);
        END IF;
        IF NEW IS NOT DISTINCT FROM OLD AND EXISTS (
            SELECT FROM runs JOIN todos ON todos.id = todo_id
            WHERE runs.id = OLD.run_id AND erased_at IS NOT NULL
                AND state NOT IN ('open', 'running', 'awaiting_review')
        ) THEN
            RETURN NEW;
        END IF;
    END IF;
    RAISE check_violation USING MESSAGE = 'the table ' || TG_TABLE_NAME || ' is append-only';
END $$;
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_TODOS, _WHAT_STAYS, _GUARD.replace("{schema}", str(schema))):
        op.get_bind().exec_driver_sql(script)
