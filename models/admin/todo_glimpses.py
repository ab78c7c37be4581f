"""Small parts of todos, for pages that are read again and again."""

from ..postgres.statement import Executor, Statement

_TITLES = Statement("SELECT key, title FROM {schema}.todos WHERE key = ANY(%(keys)s::text[])")
_LAST_OUTPUT = Statement("""
    SELECT right(string_agg(text, '' ORDER BY id), %(longest)s::int) FROM (
        SELECT id, text FROM {schema}.run_output
        WHERE run_id = %(run_id)s::text AND step = %(step)s::text ORDER BY id DESC LIMIT 500
    ) latest
""")


def titles(executor: Executor, keys: list[str]) -> dict[str, str]:
    return dict(executor.run(_TITLES, keys=keys)) if keys else {}


def last_output(executor: Executor, run_id: str, step: str, longest: int) -> str:
    return executor.run(_LAST_OUTPUT, run_id=run_id, step=step, longest=longest)[0][0] or ""
