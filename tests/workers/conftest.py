import pytest

from support.waiting import eventually


@pytest.fixture(scope="module")
def shop(module_sandbox):
    """The shop, with one worker of three processes."""
    module_sandbox.sql("CREATE TABLE credits (id text)")
    shop = module_sandbox.load("apps.shop")
    module_sandbox.worker("apps.shop", pool="prefork", concurrency=3)
    return shop


@pytest.fixture
def reaches(shop):
    def reaches(key, state):
        def look():
            operation = shop.once.operations.get(key)
            return operation if operation and operation.state == state else None

        return eventually(look, f"{key} to be {state}")

    return reaches


@pytest.fixture
def parked(module_sandbox):
    def parked(count, key_pattern):
        query = "SELECT count(*) FROM {schema}.outbox WHERE state = 'parked' AND key LIKE %s"
        eventually(lambda: module_sandbox.sql(query, [key_pattern]) == [(count,)], "parking")

    return parked
