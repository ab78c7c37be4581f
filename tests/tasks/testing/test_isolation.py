"""A test sees nothing of the application or of another test, and leaves nothing behind."""

import pytest
from celery import Celery

from onceproof import InvalidCall, Onceproof, SetupError, Unavailable
from onceproof.config.local.ports import free_port
from onceproof.testing import drain, isolated


def define_cook(once, done):
    @once.task(key="cook:{dish}")
    def cook(dish):
        done.append(dish)
        return dish

    return cook


def schemas(sandbox):
    return sandbox.sql("SELECT nspname FROM pg_namespace WHERE nspname ~ '^onceproof_test'")


def test_each_block_starts_empty_and_leaves_nothing(unisolated, module_sandbox):
    cook = define_cook(unisolated, done := [])
    module_sandbox.redis.flushdb()
    for _ in range(2):
        with isolated(unisolated) as isolation:
            assert schemas(module_sandbox) == [(isolation.schema,)]
            result = cook.delay("soup")
            drain()
            assert result.get(timeout=5) == "soup"
            cook.delay("left over")
    assert done == ["soup", "soup"]
    assert schemas(module_sandbox) == []
    assert module_sandbox.redis.keys() == []


def test_the_apps_own_tables_and_queue_are_untouched_and_come_back(unisolated, module_sandbox):
    cook = define_cook(unisolated, done := [])
    module_sandbox.redis.flushdb()
    unisolated.migrate()
    unisolated.enqueue(cook.s("real"))
    cook.delay("real too")
    with isolated(unisolated):
        assert unisolated.operations.list() == []
        cook.delay("pretend")
        drain()
    cook.delay("real again")
    assert done == ["pretend"]
    assert module_sandbox.redis.llen("celery") == 3
    keys = {operation.key for operation in unisolated.operations.list()}
    assert keys == {"cook:real", "cook:real too", "cook:real again"}


def test_a_broker_in_the_environment_gets_no_message(unisolated, module_sandbox, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", module_sandbox.redis_url)
    module_sandbox.redis.flushdb()
    cook = define_cook(unisolated, [])
    with isolated(unisolated):
        cook.delay("soup")
        assert module_sandbox.redis.llen("celery") == 0
        assert len(drain()) == 1


def test_a_server_given_as_none_is_private(module_sandbox):
    closed = f"127.0.0.1:{free_port()}"
    with Celery("kitchen", broker=f"redis://{closed}", backend=f"redis://{closed}") as app:
        once = Onceproof(app, database_url=module_sandbox.database_url)
        cook = define_cook(once, [])
        with isolated(once, lease_url=None):
            result = cook.delay("soup")
            drain()
            assert result.get(timeout=5) == "soup"


def test_a_server_that_is_down_is_reported_and_the_next_block_works(unisolated):
    with (
        pytest.raises(Unavailable, match="Cannot connect to Postgres"),
        isolated(unisolated, database_url=f"postgresql://127.0.0.1:{free_port()}/shop"),
    ):
        pass
    with isolated(unisolated):
        assert drain() == []


def test_the_password_stays_out_of_a_failure_report(unisolated, module_sandbox):
    with isolated(unisolated) as isolation:
        assert module_sandbox.postgres_server.password in isolation.database_url
        assert module_sandbox.postgres_server.password not in repr(isolation)


def test_a_schema_of_the_users_choosing_is_never_dropped(unisolated):
    with (
        pytest.raises(InvalidCall, match="drops its"),
        isolated(unisolated, schema="public"),
    ):
        pass


def test_blocks_do_not_nest(once):
    with pytest.raises(SetupError, match="in force already"), isolated(once):
        pass


def test_one_of_several_apps_is_never_guessed(unisolated):
    with Celery("cellar") as other:
        Onceproof(other)
        with pytest.raises(SetupError, match=r"'cellar'.*'kitchen'.*Choose one"), isolated():
            pass


def test_handle_that_was_kept_outside_follows_the_test_into_its_schema(unisolated):
    cook, kept = define_cook(unisolated, []), unisolated.operations
    with isolated(unisolated):
        cook.delay("kept")
        assert [operation.args for operation in kept.list()] == [["kept"]]
