import gc

import pytest


@pytest.fixture(scope="session", autouse=True)
def results_go_before_redis(redis_server):
    """On Celery 5.4, a result that is collected later tries for minutes to unsubscribe."""
    yield
    gc.collect()
