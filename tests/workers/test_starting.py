import pytest

from support.sending import straight
from support.waiting import PATIENCE


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("ONCEPROOF_DATABASE_URL", None, "Onceproof needs Postgres"),
        ("CELERY_BROKER_URL", "memory://", "Set lease_url"),
    ],
)
def test_a_worker_that_could_never_work_says_why_and_exits(sandbox, variable, value, complaint):
    ended = sandbox.run("celery", "-A", "apps.shop", "worker", env={variable: value})
    assert ended.returncode == 1
    assert complaint in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_missing_migration_is_one_error_and_drops_no_message(sandbox):
    shop = sandbox.load("apps.shop", migrate=False)
    worker = sandbox.worker("apps.shop")
    worker.wait_for_log("onceproof migrate")
    result = straight(shop.charge.s(1))
    worker.wait_for_log("will be delivered again")
    assert worker.output().count("will keep trying") == 1
    assert shop.ledger.count("charge:1") == 0
    shop.once.migrate()
    assert result.get(PATIENCE) == {"order": 1, "cents": 100}
