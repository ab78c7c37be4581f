"""What a relay must know to pack: which tasks are quick, and that every worker opens packs."""

from alembic import op

revision = "0018"
down_revision = "0017"

_TABLES = """
CREATE TABLE paces (
    task text COLLATE "C" PRIMARY KEY,
    seconds double precision NOT NULL,
    seen_at timestamptz NOT NULL
);

-- A worker of 0.1.0 reports nothing about itself, but it keeps asking for the relay's turn.
ALTER TABLE turns ADD COLUMN opens_packs boolean NOT NULL DEFAULT false;
CREATE FUNCTION note_worker_without_packs() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO "{schema}".turns VALUES ('without packs', NEW.worker, NEW.taken_at)
    ON CONFLICT (chore) DO UPDATE SET worker = excluded.worker, taken_at = excluded.taken_at;
    RETURN NEW;
END $$;
CREATE TRIGGER note_worker_without_packs BEFORE INSERT ON turns FOR EACH ROW
    WHEN (NEW.chore = 'relay' AND NOT NEW.opens_packs) EXECUTE FUNCTION note_worker_without_packs();
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    op.get_bind().exec_driver_sql(_TABLES.format(schema=schema))
