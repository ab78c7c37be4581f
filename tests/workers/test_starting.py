import pytest
from celery import Celery

from onceproof import Onceproof, SetupError
from onceproof.config.local.ports import free_port
from onceproof.tasks.worker.refusals import check_servers
from support.sending import straight
from support.waiting import PATIENCE


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("ONCEPROOF_DATABASE_URL", None, "Onceproof needs Postgres"),
        ("CELERY_BROKER_URL", "memory://", "Set lease_url"),
        ("ONCEPROOF_POOL_SIZE", "many", "Correct the variable ONCEPROOF_POOL_SIZE"),
        ("ONCEPROOF_NAMESPCE", "shop", "Did you mean ONCEPROOF_NAMESPACE?"),
    ],
)
def test_a_worker_that_could_never_work_says_why_and_exits(sandbox, variable, value, complaint):
    ended = sandbox.run("celery", "-A", "apps.shop", "worker", env={variable: value})
    assert ended.returncode == 1
    assert complaint in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_worker_with_a_wrong_database_password_never_says_that_it_is_ready(sandbox):
    url = sandbox.database_url.replace(sandbox.postgres_server.password, "hunter22")
    worker = sandbox.worker("apps.shop", env={"ONCEPROOF_DATABASE_URL": url}, wait=False)
    assert worker.wait_exit() == 1
    assert "password authentication failed" in worker.output()
    assert not any(word in worker.output() for word in ("ready.", "Traceback", "hunter22"))


def check(sandbox, **settings):
    app = Celery(broker=sandbox.redis_url, set_as_current=False)
    runtime = Onceproof(app, **{"database_url": sandbox.database_url, **settings})._runtime
    check_servers(app, runtime.settings, runtime.database.server)


@pytest.mark.parametrize("password", [":hunter22@", ""])
def test_a_wrong_login_to_the_lease_store_is_refused(sandbox, password):
    with pytest.raises(SetupError, match=r"refused the login\. Correct the lease_url"):
        check(sandbox, lease_url=f"redis://{password}127.0.0.1:{sandbox.redis_server.port}/0")


@pytest.mark.parametrize("setting", ["database_url", "listen_url"])
def test_a_database_that_does_not_exist_is_refused(sandbox, setting):
    with pytest.raises(SetupError, match=f"does not exist. Correct the {setting}"):
        check(sandbox, **{setting: f"{sandbox.database_url}_absent"})


def test_a_host_that_turns_us_away_is_no_reason_to_refuse_while_another_is_down(sandbox):
    ports = sandbox.postgres_server.port, free_port()
    for one, other in (ports, ports[::-1]):
        url = f"postgresql://shop:hunter22@127.0.0.1:{one},127.0.0.1:{other}/shop"
        assert check(sandbox, database_url=url) is None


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
