"""How long the oldest message has waited is known without reading the backlog."""

import re

from onceproof.models.admin import counts
from onceproof.models.postgres.statement import Statement

BACKLOG = """
INSERT INTO {schema}.outbox (key, task, task_id, state, since, queue, envelope, body_type, body)
SELECT 'mail:' || n, 'shop.mail', n, 'sent', now() - make_interval(secs => n), 'celery', '', '', ''
FROM generate_series(1, 3000) n
"""


def test_oldest_message_in_the_broker_is_found_without_reading_the_others(sandbox):
    database = sandbox.load("apps.shop").once._runtime.database
    sandbox.sql(BACKLOG)
    sandbox.sql("ANALYZE {schema}.outbox")
    assert 3000 <= counts.ages(database).oldest_sent < 4000
    plan = database.run(Statement(f"EXPLAIN (ANALYZE, TIMING OFF) {counts._AGES._sql}"))
    assert max(map(int, re.findall(r"actual rows=(\d+)", str(plan)))) == 1
