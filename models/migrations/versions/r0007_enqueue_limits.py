"""The function `enqueue` refuses names, headers and numbers that no worker could take."""

from alembic import op

revision = "0007"
down_revision = "0006"

_CHECKS = r"""
CREATE OR REPLACE FUNCTION problem_with_arguments(
    args jsonb, kwargs jsonb, largest bigint, deepest integer
) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN jsonb_typeof(args) IS DISTINCT FROM 'array' THEN 'args must be a JSON array.'
        WHEN jsonb_typeof(kwargs) IS DISTINCT FROM 'object' THEN 'kwargs must be a JSON object.'
        WHEN (largest > 0 AND deepest BETWEEN 1 AND 200) IS NOT TRUE
            THEN 'max_argument_bytes must be above 0, and max_argument_depth from 1 to 200.'
        WHEN kwargs ? '__type__' THEN 'No worker could read a parameter named __type__.'
        -- Before they are written out: 1e100000 takes a few bytes until then.
        WHEN jsonb_path_exists(
            arguments, 'strict $.** ? (@.type() == "number" && @.abs() >= 1e4300)'
        )
            THEN 'A number in the arguments has more than 4300 digits. Pass it as text.'
        WHEN octet_length(arguments::text) > largest
            THEN 'The arguments have ' || octet_length(arguments::text)
                || ' bytes, and the limit is ' || largest
                || '. Pass an id instead, or raise max_argument_bytes.'
        WHEN jsonb_path_exists(arguments, (
            'strict $.**{' || deepest + 2 || '} ? (@.type() == "array" || @.type() == "object")'
        )::jsonpath)
            THEN 'The arguments are nested more than ' || deepest
                || ' levels deep. Pass an id instead, or raise max_argument_depth.'
    END
    FROM jsonb_build_array(args, kwargs) AS arguments
$$;

CREATE OR REPLACE FUNCTION problem_with_options(
    task text, queue text, eta timestamptz, priority integer, headers jsonb
) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN (length(task) <= 255 AND task ~ '^[^\u0001-\u001f\u007f-\u009f]+$') IS NOT TRUE
            THEN 'task must be the name of a task, of at most 255 characters.'
        WHEN length(queue) > 255 OR queue !~ '^[^\u0001-\u001f\u007f-\u009f]+$'
            THEN 'queue must be the name of a queue, of at most 255 characters.'
        WHEN eta >= '9999-01-01' THEN 'eta must lie before the year 9999.'
        WHEN priority NOT BETWEEN 0 AND 255 THEN 'priority must be from 0 to 255.'
        WHEN jsonb_typeof(headers) IS DISTINCT FROM 'object' THEN 'headers must be a JSON object.'
        WHEN octet_length(headers::text) > 65536
            THEN 'The headers have more than 65536 bytes. Pass what is large as an argument.'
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


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_CHECKS)
