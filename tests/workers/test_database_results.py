"""Chords end, once, where results are kept in a database."""

import json
import sys

import pytest

from support.waiting import eventually

APP = "apps.database_results"


@pytest.mark.parametrize("backend", ["db+", "django-db"])
def test_a_chord_calls_its_body_or_its_errback_once(sandbox, backend):
    if backend == "db+":
        backend += sandbox.database_url.replace("postgresql:", "postgresql+psycopg:")
    sandbox.env["CELERY_RESULT_BACKEND"] = backend
    sandbox.spawn(sys.executable, "-m", APP)
    sandbox.ledger.wait_for("migrated")
    sandbox.worker(APP, wait=False)
    endings = json.loads(sandbox.ledger.wait_for("ended")[0]["text"])
    assert endings == {"guarded": [1, 2, 2], "mixed": [1, 3, 4], "failed": "ChordError"}
    owed = "SELECT 1 FROM {schema}.outbox WHERE state <> 'kept'"
    eventually(lambda: not sandbox.sql(owed), "every answer")
    ran = [*(f"member {n}" for n in (1, 2, 3, -1)), "total guarded", "total mixed", "alarm"]
    assert sandbox.ledger.counts("") == dict.fromkeys([*ran, "migrated", "ended"], 1)
