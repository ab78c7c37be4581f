"""Flow control: gates, the messages that are held at them, and the starts that a rate counts."""

from alembic import op

revision = "0015"
down_revision = "0014"

_TABLES = """
CREATE TABLE gates (
    name text COLLATE "C" PRIMARY KEY,
    revision bigint NOT NULL DEFAULT 1,
    look_at timestamptz,
    needed_until timestamptz NOT NULL DEFAULT clock(),
    paused_at timestamptz,
    paused_by text,
    failures integer NOT NULL DEFAULT 0,
    tripped_at timestamptz,
    probes integer NOT NULL DEFAULT 0,
    probe_at timestamptz,
    released_at timestamptz,
    is_relapse boolean NOT NULL DEFAULT false,
    throttled_until timestamptz,
    most integer,
    period double precision,
    rate_by text,
    rate_until timestamptz,
    started bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);
CREATE INDEX gates_to_look_at ON gates (look_at) WHERE look_at IS NOT NULL;

CREATE TABLE starts (
    gate text COLLATE "C",
    number bigint,
    at timestamptz NOT NULL,
    needed_until timestamptz NOT NULL,
    PRIMARY KEY (gate, number)
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
CREATE INDEX starts_by_age ON starts (needed_until);

ALTER TABLE outbox ADD COLUMN gate text COLLATE "C";
CREATE INDEX outbox_at_gate ON outbox (gate, ((state = 'held')::integer), (id + 0))
    WHERE gate IS NOT NULL;
"""

# Start n may come a period after start n - most, so no period holds more than `most`.
# Where tasks or steps give one key different rates, the slowest that is in use binds them all.
_TAKE_START = """
CREATE FUNCTION take_start(
    gate text, owner text, most integer, period double precision, spacing double precision,
    lead double precision,
    OUT number bigint, OUT wait double precision
) LANGUAGE plpgsql SET search_path = "{schema}", pg_temp SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    it record;
    start timestamptz;
    is_bound boolean;
    span interval := make_interval(secs => spacing);
BEGIN
    LOOP
        SELECT * INTO it FROM gates g WHERE g.name = gate FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO gates (name) VALUES (gate) ON CONFLICT DO NOTHING;
    END LOOP;
    SELECT s.at + span INTO start FROM starts s
    WHERE s.gate = gate AND s.number = it.started + 1 - most;
    is_bound := it.rate_by <> owner AND it.rate_until > clock()
        AND it.most / it.period < most / period;
    IF is_bound THEN
        span := greatest(span, make_interval(secs => it.period + spacing - period));
        start := greatest(start, (
            SELECT s.at + make_interval(secs => it.period + spacing - period) FROM starts s
            WHERE s.gate = gate AND s.number = it.started + 1 - it.most
        ));
    ELSIF (it.most, it.period) IS DISTINCT FROM (most, period)
        OR (it.rate_until > clock() + 1.5 * span) IS NOT TRUE
    THEN
        UPDATE gates g SET most = most, period = period, rate_by = owner,
            rate_until = clock() + 3 * span
        WHERE g.name = gate;
    END IF;
    start := greatest(start, it.throttled_until, clock());
    IF start > clock() + make_interval(secs => lead) THEN RETURN; END IF;
    number := it.started + 1;
    wait := extract(epoch FROM start - clock());
    UPDATE gates g SET started = number, needed_until = greatest(g.needed_until, start + 2 * span)
    WHERE g.name = gate;
    INSERT INTO starts VALUES (gate, number, start, start + span)
    ON CONFLICT ON CONSTRAINT starts_pkey DO UPDATE SET at = start, needed_until = start + span;
END $$;
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_TABLES, _TAKE_START.replace("{schema}", str(schema))):
        op.get_bind().exec_driver_sql(script)
