import pytest
from celery import Celery

from onceproof import Onceproof
from onceproof.testing import isolated


@pytest.fixture
def once(postgres_server, redis_server):
    """A new app with no tasks, whose messages only `drain()` reads."""
    app = Celery("sending", broker="memory://", backend=redis_server.url, set_as_current=False)
    once = Onceproof(app)
    with isolated(once, database_url=postgres_server.url, lease_url=redis_server.url):
        yield once
    app.close()
