"""Marks on a message, so that only one of its copies ever acts on what follows it; and chords
whose members pass through the first release's workers."""

from alembic import op

revision = "0011"
down_revision = "0010"

_COLUMNS = """
ALTER TABLE outbox ADD COLUMN followed integer, ADD COLUMN counted_at timestamptz;
ALTER TABLE duplicates ADD COLUMN is_casualty boolean NOT NULL DEFAULT false;
"""

# A message is `taken` from the start only if it came through the broker unrecorded, as the last
# step of a chain does that such a worker sends. That release would put it in no join.
_TRIGGER = """
CREATE FUNCTION take_place_in_chord() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = "{schema}", pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    chord json;
    chord_id text;
    number bigint;
    its_state text;
BEGIN
    BEGIN
        chord := NEW.body::json -> 2 -> 'chord';
        IF chord ->> 'task' IS DISTINCT FROM 'onceproof.place' THEN RETURN NULL; END IF;
        chord_id := chord -> 'args' ->> 0;
        number := chord -> 'args' ->> 1;
    EXCEPTION WHEN data_exception THEN RETURN NULL;
    END;
    UPDATE operations SET is_joined = true
    WHERE key = NEW.key AND task_id = NEW.task_id AND number IS NOT NULL
        AND EXISTS (SELECT FROM joins WHERE id = chord_id)
    RETURNING state INTO its_state;
    IF NOT FOUND THEN RETURN NULL; END IF;
    INSERT INTO join_members (join_id, place, key) VALUES (chord_id, number, NEW.key)
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        INSERT INTO join_changes (join_id, counts)
        VALUES (chord_id, jsonb_build_object(its_state, 1));
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER take_place_in_chord AFTER INSERT ON outbox FOR EACH ROW
    WHEN (NEW.state = 'taken' AND strpos(NEW.body, '"onceproof.place"') > 0)
    EXECUTE FUNCTION take_place_in_chord();
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_COLUMNS, _TRIGGER.format(schema=schema)):
        op.get_bind().exec_driver_sql(script)
