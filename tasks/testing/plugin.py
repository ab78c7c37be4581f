"""The pytest plug-in. Every pytest run loads it, so it imports nothing until it is used."""

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .isolation import Isolation


@pytest.fixture
def onceproof_isolation(request: pytest.FixtureRequest) -> Iterator["Isolation"]:
    """Gives the app's Onceproof an empty schema and a broker that only `drain()` reads."""
    from .isolation import isolated

    if _uses_pytest_django(request.config):
        request.getfixturevalue("db")  # until then, Django names its real database
    with isolated() as isolation:
        yield isolation


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """pytest-django makes its test database only if it sees a test that asks for it."""
    if _uses_pytest_django(config):
        for item in items:
            names = getattr(item, "fixturenames", [])
            if "onceproof_isolation" in names and "db" not in names:
                names.insert(names.index("onceproof_isolation"), "db")
    return (yield)


def _uses_pytest_django(config: pytest.Config) -> bool:
    django = sys.modules.get("django.conf")
    return bool(django and django.settings.configured and config.pluginmanager.has_plugin("django"))
