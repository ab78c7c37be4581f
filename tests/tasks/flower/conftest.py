import pytest

from support.browser import open_browser


@pytest.fixture(scope="module")
def browser(flower):
    with open_browser(flower) as browser:
        yield browser
