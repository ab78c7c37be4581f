"""Real servers, and sandboxes on them. Each pytest process has servers of its own."""

from contextlib import contextmanager, nullcontext

import hypothesis
import pytest

from onceproof.config.local.postgres import LocalPostgres
from onceproof.config.local.redis import LocalRedis
from support.sandbox import REDIS_DATABASES, Sandbox

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def _redis():
    return LocalRedis(settings={"databases": REDIS_DATABASES})


@pytest.fixture(scope="session")
def postgres_server():
    with LocalPostgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with _redis() as server:
        yield server


@pytest.fixture(scope="session")
def open_sandbox(postgres_server, redis_server, tmp_path_factory):
    """Gives a context manager, for a fixture of any scope."""

    @contextmanager
    def opened(*, private_postgres=False, private_redis=False, env=None):
        with (
            LocalPostgres() if private_postgres else nullcontext(postgres_server) as postgres,
            _redis() if private_redis else nullcontext(redis_server) as redis,
            Sandbox(postgres, redis, tmp_path_factory.mktemp("sandbox"), env) as sandbox,
        ):
            yield sandbox

    return opened


@pytest.fixture
def sandbox(open_sandbox):
    with open_sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def module_sandbox(open_sandbox):
    with open_sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def private_sandbox(open_sandbox):
    """On servers of its own, which the test may flush, stop or restart."""
    with open_sandbox(private_postgres=True, private_redis=True) as sandbox:
        yield sandbox
