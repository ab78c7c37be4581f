import pytest
from celery import Celery

from onceproof import Onceproof
from onceproof.testing import isolated


@pytest.fixture
def once(module_sandbox):
    url = module_sandbox.redis_url
    with Celery("shop", broker=url, backend=url) as app:
        once = Onceproof(app, database_url=module_sandbox.database_url)
        with isolated(once):
            yield once
