import pytest

from onceproof.models.postgres.statement import NOW, Statement


@pytest.fixture
def sql(once):
    return lambda text: once._services.runtime.database.run(Statement(text))


@pytest.fixture
def now(sql):
    """By the clock that `drain()` moves."""

    def now():
        [(moment,)] = sql(f"SELECT {NOW}")
        return moment.timestamp()

    return now


@pytest.fixture
def counts(sql):
    return lambda: dict(
        sql("SELECT state, count(*) FROM {schema}.operations WHERE parent IS NULL GROUP BY 1")
    )


@pytest.fixture
def define(once):
    """Celery takes no lambda as a task."""

    def define(function, **options):
        def run(n=None):
            return function(n)

        return once.task(**options)(run)

    return define
