"""Finding an operation by the task id of one of its callers."""

from alembic import op

revision = "0009"
down_revision = "0008"

_TABLES = """
CREATE INDEX operations_ended_by_task_id ON operations USING hash (task_id)
    WHERE parent IS NULL AND task_id <> key
        AND state NOT IN ('pending', 'awaiting_review', 'running');

CREATE TABLE duplicates (
    task_id text COLLATE "C" PRIMARY KEY,
    key text COLLATE "C" NOT NULL,
    conflicts boolean NOT NULL,
    followers text,
    created_at timestamptz NOT NULL
);
CREATE INDEX duplicates_by_key ON duplicates (key);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_TABLES)
