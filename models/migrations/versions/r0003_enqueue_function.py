"""The function `enqueue`, for triggers and for programs in other languages.

It writes what `once.enqueue(..., key=...)` writes in a sender without the task's code.
"""

from alembic import op

revision = "0003"
down_revision = "0002"

_CHECKS = r"""
CREATE FUNCTION problem_with_key(key text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN key IS NULL THEN 'A key must be text, not NULL.'
        WHEN key ~ '[\u0001-\u001f\u007f-\u009f]'
            THEN 'The key ' || to_json(key) || ' holds a control character. Remove it.'
        WHEN length(key) > 255
            OR key ~ '^[ \u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]*$'
            THEN 'A key must have 1 to 255 characters, not all blank; this one has '
                || length(key) || '. Build it from an id, or hash the long part.'
    END
$$;

CREATE FUNCTION problem_with_arguments(args jsonb, kwargs jsonb, largest bigint, deepest integer)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN jsonb_typeof(args) IS DISTINCT FROM 'array' THEN 'args must be a JSON array.'
        WHEN jsonb_typeof(kwargs) IS DISTINCT FROM 'object' THEN 'kwargs must be a JSON object.'
        WHEN (largest > 0 AND deepest BETWEEN 1 AND 200) IS NOT TRUE
            THEN 'max_argument_bytes must be above 0, and max_argument_depth from 1 to 200.'
        WHEN size > largest
            THEN 'The arguments have ' || size || ' bytes, and the limit is ' || largest
                || '. Pass an id instead, or raise max_argument_bytes.'
        WHEN jsonb_path_exists(arguments, (
            'strict $.**{' || deepest + 2 || '} ? (@.type() == "array" || @.type() == "object")'
        )::jsonpath)
            THEN 'The arguments are nested more than ' || deepest
                || ' levels deep. Pass an id instead, or raise max_argument_depth.'
    END
    FROM jsonb_build_array(args, kwargs) AS arguments, octet_length(arguments::text) AS size
$$;

CREATE FUNCTION problem_with_options(
    task text, queue text, eta timestamptz, priority integer, headers jsonb
) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN (task ~ '^[^\u0001-\u001f\u007f-\u009f]+$') IS NOT TRUE
            THEN 'task must be the name of a task.'
        WHEN queue !~ '^[^\u0001-\u001f\u007f-\u009f]+$' THEN 'queue must be the name of a queue.'
        WHEN eta >= '9999-01-01' THEN 'eta must lie before the year 9999.'
        WHEN priority NOT BETWEEN 0 AND 255 THEN 'priority must be from 0 to 255.'
        WHEN jsonb_typeof(headers) IS DISTINCT FROM 'object' THEN 'headers must be a JSON object.'
        ELSE (
            SELECT 'The header ' || to_json(name) || ' must be a string, and none of Celery''s own.'
            FROM jsonb_each(headers) AS given(name, value)
            WHERE jsonb_typeof(value) <> 'string' OR starts_with(name, 'onceproof_') OR name IN (
                'id', 'task', 'lang', 'eta', 'expires', 'group', 'group_index', 'retries',
                'timelimit', 'ignore_result', 'replaced_task_nesting', 'stamped_headers', 'stamps',
                'compression', 'operation_key', '__type__'
            )
            LIMIT 1
        )
    END
$$;
"""

_ENQUEUE = """
CREATE FUNCTION enqueue(
    task text,
    key text,
    args jsonb DEFAULT '[]',
    kwargs jsonb DEFAULT '{}',
    queue text DEFAULT NULL,
    eta timestamptz DEFAULT NULL,
    priority integer DEFAULT NULL,
    headers jsonb DEFAULT '{}',
    max_argument_bytes bigint DEFAULT 1048576,
    max_argument_depth integer DEFAULT 100
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = "{schema}", pg_temp AS $$
#variable_conflict use_variable
DECLARE
    problem text := coalesce(
        'InvalidKey: ' || problem_with_key(key),
        'InvalidCall: ' || problem_with_options(task, queue, eta, priority, headers),
        'InvalidCall: '
            || problem_with_arguments(args, kwargs, max_argument_bytes, max_argument_depth)
    );
    task_id text := gen_random_uuid();
    due_at timestamptz := greatest(clock(), eta);
    body text := jsonb_build_array(
        args, kwargs, '{"callbacks": null, "errbacks": null, "chain": null, "chord": null}'::jsonb
    );
    envelope text := jsonb_strip_nulls(jsonb_build_object(
        'v', 1, 'headers', headers, 'properties', jsonb_build_object('priority', priority)
    ));
    created boolean;
    earlier record;
BEGIN
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = problem;
    END IF;
    LOOP  -- again only if the key is pruned between the two statements
        INSERT INTO operations (key, task, task_id, state, due_at, arguments_type, arguments)
        VALUES (key, task, task_id, 'pending', due_at, 'application/json', body)
        ON CONFLICT ON CONSTRAINT operations_pkey DO NOTHING;
        created := FOUND;
        EXIT WHEN created;
        SELECT o.task, o.parent, o.arguments INTO earlier FROM operations o WHERE o.key = key;
        EXIT WHEN FOUND;
    END LOOP;

    IF created THEN
        INSERT INTO events (type, key, data)
        VALUES ('operation.pending', key, jsonb_build_object('task', task, 'attempt', 0));
    ELSIF earlier.task <> task OR earlier.parent IS NOT NULL THEN
        RAISE unique_violation USING MESSAGE = 'KeyConflict: ' || to_json(key)
            || ' was first used by the task ' || earlier.task
            || '. Use a new key for a new operation.';
    ELSE
        BEGIN
            IF earlier.arguments::jsonb - 2 = jsonb_build_array(args, kwargs) THEN
                RETURN false;
            END IF;
        EXCEPTION WHEN data_exception THEN
            NULL;  -- they are not JSON that Postgres reads
        END;
        -- Only the task's code can tell whether these are the same call, so a worker is asked.
    END IF;
    INSERT INTO outbox (key, task, task_id, state, since, queue, envelope, body_type, body)
    VALUES (key, task, task_id, 'due', due_at, queue, envelope, 'application/json', body);
    PERFORM pg_notify('{schema}', '');
    RETURN created;
END $$;

-- It runs with its owner's rights, so that a sender needs none on the tables.
REVOKE EXECUTE ON FUNCTION enqueue FROM PUBLIC;
"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    for script in (_CHECKS, _ENQUEUE.replace("{schema}", str(schema))):
        op.get_bind().exec_driver_sql(script)
