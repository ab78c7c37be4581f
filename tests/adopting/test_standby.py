"""Nothing is decided on a standby, whose silence about a row proves nothing."""

import pytest

from onceproof import Unavailable
from onceproof.jobs.admin.doctor import reach
from onceproof.jobs.outbox.listener import Listener
from onceproof.models.postgres.database import Database
from onceproof.models.postgres.statement import Statement
from support.promises import APP
from support.standby import Standby
from support.waiting import eventually

IS_STANDBY = Statement("SELECT pg_is_in_recovery()")


@pytest.fixture(scope="module")
def lagging(open_sandbox):
    with open_sandbox(private_postgres=True) as sandbox:
        orders = sandbox.load(APP)
        with Standby(sandbox.postgres_server) as standby:
            standby.pause()
            yield sandbox, orders, standby


@pytest.mark.parametrize("options", ["", "?target_session_attrs=prefer-standby"])
def test_every_connection_passes_over_a_standby_that_is_listed_first(lagging, options):
    sandbox, _, standby = lagging
    database = Database(standby.before_primary(sandbox.database_url) + options, sandbox.schema)
    listener = Listener(database.server, sandbox.schema)
    listener.wait(0)
    assert listener.is_listening
    assert database.run(IS_STANDBY) == [(False,)]
    with database.engine.connect() as connection:
        assert not connection.exec_driver_sql(IS_STANDBY.sql("")).scalar()
    listener.close()
    database.close()


def test_a_standby_alone_is_an_outage_that_doctor_names(lagging):
    sandbox, _, standby = lagging
    database = Database(standby.in_place_of_primary(sandbox.database_url), sandbox.schema)
    with pytest.raises(Unavailable, match="is a standby"):
        database.run(IS_STANDBY)
    [finding] = reach(database, str)
    assert (finding.level, f":{standby.port} is a standby" in finding.message) == ("problem", True)
    assert "writable primary" in finding.fix


def test_committed_work_survives_a_spell_in_which_only_a_lagging_standby_answers(lagging):
    sandbox, orders, standby = lagging
    url = standby.after_primary(sandbox.database_url)
    worker = sandbox.worker(APP, env={"ONCEPROOF_DATABASE_URL": url}, args=["-Q", "other"])
    calls = orders.once.enqueue_many([orders.charge.s(order) for order in range(3)])
    eventually(lambda: sandbox.redis.llen("celery") == 3, "the messages to be sent")
    sandbox.postgres_server.stop()
    try:
        orders.app.control.add_consumer("celery")
        eventually(lambda: sandbox.redis.llen("celery") < 3, "the worker to take one")
        worker.wait_for_log("is a standby")
    finally:
        sandbox.postgres_server.start()
    for call in calls:
        assert orders.once.operations.wait(call.key, timeout=60).state == "succeeded"
        assert orders.ledger.count(call.key) == 1
