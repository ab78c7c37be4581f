"""Lets a concurrency key and `prune` pass over work that is due later."""

from alembic import op

revision = "0012"
down_revision = "0011"

_WAKES_AT = (
    "(CASE WHEN due_at > updated_at THEN due_at WHEN due_at IS NOT NULL THEN '-infinity' END)"
)

_TABLES = f"""
CREATE INDEX operations_in_line ON operations (lane, {_WAKES_AT}, (id + 0))
    WHERE lane IS NOT NULL AND {_WAKES_AT} IS NOT NULL;

CREATE TABLE prune_cursor (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    position bigint NOT NULL
);
CREATE TABLE spared_events (position bigint PRIMARY KEY, waits_for text COLLATE "C");
CREATE INDEX spared_events_by_owner ON spared_events (waits_for) WHERE waits_for IS NOT NULL;
CREATE INDEX spared_events_to_revisit ON spared_events ((position + 0)) WHERE waits_for IS NULL;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_TABLES)
