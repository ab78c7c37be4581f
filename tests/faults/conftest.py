import pytest

from support.scene import Scene


@pytest.fixture
def scene(sandbox):
    return Scene(sandbox)


@pytest.fixture(scope="module")
def module_scene(module_sandbox):
    return Scene(module_sandbox)
