"""The pytest plug-in. It is installed beside the package, so that loading it imports no Celery."""

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from onceproof.testing import Isolation


@pytest.fixture
def onceproof_isolation(request: pytest.FixtureRequest) -> Iterator["Isolation"]:
    """Gives the app's Onceproof an empty schema and a broker that only `drain()` reads."""
    from onceproof.testing import isolated

    if "transactional_db" in request.fixturenames:
        request.getfixturevalue("transactional_db")  # until then, Django names its real database
    with isolated() as isolation:
        yield isolation


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Under pytest-django, a test needs the test database first, and commits that are real."""
    django = sys.modules.get("django.conf")
    if django and django.settings.configured and config.pluginmanager.has_plugin("django"):
        for item in items:
            names = getattr(item, "fixturenames", [])
            if "onceproof_isolation" in names and "transactional_db" not in names:
                names.insert(names.index("onceproof_isolation"), "transactional_db")
    return (yield)
