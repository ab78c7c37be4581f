"""Small parts of todos, for pages that are read again and again."""

from ..postgres.statement import Executor, Statement

_TITLES = Statement("SELECT key, title FROM {schema}.todos WHERE key = ANY(%(keys)s::text[])")
# Any other open todo has a run, which waits for its turn.
_TO_FOLLOW_UP = Statement("""
    WITH unstarted AS (
        SELECT follows, position FROM {schema}.todos t
        WHERE state = 'open' AND follows IS NOT NULL
            AND NOT EXISTS (SELECT FROM {schema}.runs WHERE todo_id = t.id)
    )
    SELECT (SELECT count(*) FROM unstarted), ARRAY(
        SELECT follows FROM unstarted WHERE %(after)s::text IS NULL OR position < (
            SELECT next.position FROM {schema}.todos failed
            JOIN {schema}.todos next ON next.key = failed.follow_up
            WHERE failed.key = %(after)s::text
        ) ORDER BY position DESC LIMIT %(limit)s::int
    )
""")
_LAST_OUTPUT = Statement("""
    SELECT right(string_agg(text, '' ORDER BY id), %(longest)s::int) FROM (
        SELECT id, text FROM {schema}.run_output
        WHERE run_id = %(run_id)s::text AND step = %(step)s::text ORDER BY id DESC LIMIT 500
    ) latest
""")


def titles(executor: Executor, keys: list[str]) -> dict[str, str]:
    return dict(executor.run(_TITLES, keys=keys)) if keys else {}


def to_follow_up(executor: Executor, limit: int, after: str | None) -> tuple[int, list[str]]:
    """How many failed todos have a follow-up that nobody has started, and a page of their keys."""
    [(total, keys)] = executor.run(_TO_FOLLOW_UP, limit=limit, after=after)
    return total, keys


def last_output(executor: Executor, run_id: str, step: str, longest: int) -> str:
    return executor.run(_LAST_OUTPUT, run_id=run_id, step=step, longest=longest)[0][0] or ""
