import pytest

from onceproof.jobs.pipelines.evidence import Outcome, Result
from onceproof.jobs.pipelines.judge.id_matching import Catalogue

TESTS = {
    "b": ("tests/test_a.py::test_b", "tests/test_a.py"),
    "bb": ("tests/test_a.py::test_bb", "tests/test_a.py"),
    "p1": ("tests.test_c.TestC::test_p[a/b.py]", "tests.test_c.TestC"),
    "p2": ("tests.test_c.TestC::test_p[2]", "tests.test_c.TestC"),
    "java": ("com.shop.CartTest::addsUp", "com.shop.CartTest"),
    "js": ("Cart totals::adds tax", "test/cart.test.js"),
    "jest": ("a.test.js::Till opens", "a.test.js"),
    "mocha": ("b.js::Drawer::shuts", "b.js"),
}
CATALOGUE = Catalogue([Result(test, Outcome.PASSED, place=place) for test, place in TESTS.values()])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("tests/test_a.py::test_b", "b"),
        (r".\tests\test_a.py::test_b", "b"),
        ("tests.test_a.test_b", "b"),
        ("test_b", "b"),
        ("test_a.py", "b bb"),
        ("tests/test_a.py::test_b*", "b bb"),
        ("tests/", "b bb p1 p2"),
        ("tests/**", "b bb p1 p2"),
        ("tests/test_c.py::TestC::test_p", "p1 p2"),
        ("tests/test_c.py::TestC::test_p[a/b.py]", "p1"),
        ("*::test_p[2]", "p2"),
        ("CartTest#addsUp", "java"),
        ("Cart totals adds tax", "js"),
        ("test/cart.test.js::adds tax", "js"),
        ("test/cart.test.js", "js"),
        ("tests/test_a.py::test_", ""),
        ("est_b", ""),
        ("Till opens", "jest"),
        ("Till opens::Till opens", "jest"),
        ("Drawer shuts", "mocha"),
        ("Drawer::shuts", "mocha"),
    ],
)
def test_an_id_is_understood_as_people_type_it(typed, meant):
    assert CATALOGUE.select(typed) == [TESTS[name][0] for name in meant.split()]


def test_the_nearest_id_is_found_for_a_typo():
    assert CATALOGUE.nearest("CartTest#adsUp") == "com.shop.CartTest::addsUp"
