"""Where each message is: its line, when it was sent, and which worker holds it."""

from alembic import op

revision = "0013"
down_revision = "0012"

_TABLES = r"""
CREATE TABLE holders (
    id text PRIMARY KEY,
    reported_at timestamptz NOT NULL,
    alive_until timestamptz NOT NULL
);

ALTER TABLE outbox
    ADD COLUMN line text,
    ADD COLUMN sent_at timestamptz,
    ADD COLUMN marked_at timestamptz,
    ADD COLUMN holder text;

-- Worked out here, so that it holds for whoever writes a message.
CREATE FUNCTION line_of(queue text, envelope text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN queue IS NULL THEN '' ELSE left(queue, 255) || ' ' || coalesce(
        CASE WHEN strpos(envelope, '"priority"') > 0
            THEN substring(envelope FROM '"priority": ?(\d{1,3})') END, '0'
    ) END
$$;
CREATE INDEX outbox_due_by_line ON outbox (line_of(queue, envelope) COLLATE "C", since, (id + 0))
    WHERE state IS NOT DISTINCT FROM 'due';
CREATE INDEX outbox_by_task_id ON outbox (task_id);
"""

_DUE_WORK = """
CREATE FUNCTION due_work() RETURNS TABLE (queue text, messages bigint) LANGUAGE sql STABLE
SECURITY DEFINER SET search_path = "{schema}", pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT queue, count(*) FROM (
        SELECT queue FROM outbox WHERE state = 'due' AND since <= clock()
        UNION ALL SELECT queue FROM outbox WHERE state IN ('sent', 'taken')
    ) work GROUP BY queue
$$;
REVOKE EXECUTE ON FUNCTION due_work FROM PUBLIC;
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_TABLES, _DUE_WORK.replace("{schema}", str(schema))):
        op.get_bind().exec_driver_sql(script)
