import pytest
from celery import Celery

from onceproof import NotApplied, Onceproof, current_operation
from onceproof.testing import isolated


class Mill:
    """Tasks that note each run in `ran`."""

    def __init__(self, once):
        self.once, self.app, self.ran = once, once.app, []
        ran = self.ran

        @once.task(name="add")
        def add(x, y):
            ran.append(("add", x, y))
            return x + y

        @once.task(name="fetch", key="fetch:{name}")
        def fetch(name, size=1):
            ran.append(("fetch", name))
            return size

        @once.task(name="total")
        def total(values):
            ran.append(("total", values))
            return values

        @once.task(name="shaky", key="shaky:{how}")
        def shaky(how):
            if current_operation().attempt == 1 or how == "always":
                raise TimeoutError if how == "unknown" else NotApplied("closed", retry=False)
            return 7

        @once.task(name="alarm")
        def alarm(task_id):
            ran.append(("alarm", task_id))

        @once.task(name="inquest")
        def inquest(request, error, traceback):
            ran.append(("inquest", request.id, type(error).__name__, list(request.args or ())))

        @once.task(name="become", bind=True)
        def become(self, *results, signature):
            ran.append(("become",))
            return self.replace(self.app.signature(signature))

        @once.app.task(name="plain", shared=False)
        def plain(value):
            ran.append(("plain", value))
            return value

        self.add, self.fetch, self.total, self.shaky = add, fetch, total, shaky
        self.alarm, self.inquest, self.become, self.plain = alarm, inquest, become, plain

    def settle(self, key, result):
        self.once.operations.resolve(self.once.operations.get(key), "applied", "ops", result)

    def retry(self, key):
        self.once.operations.retry(self.once.operations.get(key))

    def runs(self, name):
        return [tuple(rest) for first, *rest in self.ran if first == name]


@pytest.fixture
def backend(redis_server):
    return redis_server.url


@pytest.fixture
def mill(postgres_server, redis_server, backend):
    with Celery("mill", broker="memory://", backend=backend) as app:
        once = Onceproof(app)
        with isolated(once, database_url=postgres_server.url, lease_url=redis_server.url):
            yield Mill(once)
