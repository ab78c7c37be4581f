"""A release's workers never finish a todo whose terms they do not know."""

import psycopg
import pytest

from support.waiting import PATIENCE, eventually
from upgrade.releases import APP, CURRENT

PARAMS = {"rows": 3}


def test_todo_with_new_terms_waits_for_an_upgraded_worker(site, release):
    old = release.sender(site)
    old.once.migrate()
    CURRENT.migrate(site)
    once = site.load(APP, migrate=False).once
    worker = release.worker(site, "celery", concurrency=1).wait_ready()
    old.once.todos.add("Export", "export", key="first", params=PARAMS)
    [run] = once.todos.add("Export", "export", key="second", params=PARAMS, after="first").runs
    assert once.todos.wait("first", PATIENCE).state == "done"
    eventually(lambda: "has no pipeline 'export+'" in worker.output(), "the release to pass it by")
    assert old.once.todos.get("second").state == "open"
    assert site.ledger.count("work on second") == 0

    # Should its sweeper send a step under the plain name, these are what it would write.
    for write in [
        "evidence VALUES (0, %s, 1, 'worker', 1, now(), now(), '')",
        "verdicts VALUES (%s, true, '')",
    ]:
        with pytest.raises(psycopg.errors.CheckViolation, match="does not know"):
            site.sql(f"INSERT INTO {{schema}}.{write}", [run.id])

    worker.kill()
    CURRENT.worker(site, "celery", concurrency=1).wait_ready()
    assert once.todos.wait("second", PATIENCE).state == "done"
