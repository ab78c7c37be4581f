"""Takes todos through their pipelines."""

from support.waiting import PATIENCE, eventually


def await_review(once, key, version=1):
    def is_open():
        review = once.reviews.get(key)
        todo = once.todos.get(key)
        assert not todo.state.is_final, todo.comments
        return review and (review.version, review.state) == (version, "open") and review

    return eventually(is_open, f"version {version} of the plan for {key}")


def finish(once, key, pipeline, *, plan_may_fail=False, **request):
    """Adds a todo, approves its plan if it has one, and returns it once it has ended."""
    once.todos.add(request.pop("title", "Do the job"), pipeline=pipeline, key=key, **request)
    if pipeline.startswith("planned-"):
        eventually(lambda: once.todos.get(key).state not in ("open", "running"), "the planner")
        if not (plan_may_fail and once.todos.get(key).state == "failed"):
            once.reviews.approve(key, await_review(once, key).version, by="reviewer")
    return once.todos.wait(key, timeout=PATIENCE)


def said(todo):
    return "\n".join(comment.text for comment in todo.comments)


def everything_stored(sandbox):
    """All of Postgres's tables and all of Redis's strings, as one text."""
    tables = sandbox.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", [sandbox.schema])
    rows = [sandbox.sql(f"SELECT t::text FROM {{schema}}.{name} t") for (name,) in tables]
    values = sandbox.redis.mget(sandbox.redis.keys() or ["none"])
    return f"{rows} {values}"
