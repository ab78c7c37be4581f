"""Marks on a message, so that only one of its copies ever acts on what follows it."""

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.execute("ALTER TABLE outbox ADD COLUMN followed integer, ADD COLUMN counted_at timestamptz")
