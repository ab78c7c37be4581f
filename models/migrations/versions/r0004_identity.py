"""Digests of a call's parameters, plain keys, provider keys of one installation, and heartbeats."""

from alembic import op

revision = "0004"
down_revision = "0003"

_TABLES = """
ALTER TABLE operations ADD COLUMN digests text, ADD COLUMN plain_key text COLLATE "C";
CREATE UNIQUE INDEX operations_one_per_plain_key ON operations (plain_key)
    WHERE plain_key IS NOT NULL;

CREATE TABLE heartbeats (claim text COLLATE "C" PRIMARY KEY, alive_until timestamptz NOT NULL);

CREATE FUNCTION first_generation() RETURNS integer LANGUAGE sql STABLE
SET search_path FROM CURRENT AS $$
    SELECT 1048576 + mod(
        ('x' || left(encode(sha256(convert_to(min(id), 'UTF8')), 'hex'), 15))::bit(60)::bigint,
        2145386496
    )::integer FROM installation
$$;
"""

_CHANGES_TO_ENQUEUE = {
    "due_at, arguments_type, arguments)": "due_at, arguments_type, arguments, generation)",
    "'pending', due_at, 'application/json', body)": (
        "'pending', due_at, 'application/json', body, first_generation())"
    ),
}


def upgrade() -> None:
    connection = op.get_bind()
    connection.exec_driver_sql(_TABLES)
    function = connection.exec_driver_sql("SELECT pg_get_functiondef('enqueue'::regproc)")
    source = function.scalar_one()
    for before, after in _CHANGES_TO_ENQUEUE.items():
        assert source.count(before) == 1
        source = source.replace(before, after)
    connection.exec_driver_sql(source)
