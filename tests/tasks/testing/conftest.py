import pytest
from celery import Celery

from onceproof import Onceproof
from onceproof.testing import isolated


@pytest.fixture
def app(module_sandbox):
    url = module_sandbox.redis_url
    with Celery("kitchen", broker=url, backend=url) as app:
        yield app


@pytest.fixture
def unisolated(app, module_sandbox):
    return Onceproof(app, database_url=module_sandbox.database_url)


@pytest.fixture
def once(unisolated):
    with isolated(unisolated):
        yield unisolated
