"""A retry changes a call's arguments only where nothing rests on them."""

import pytest

from onceproof import KeyConflict, current_operation
from onceproof.testing import drain

FOR_EVER = {"effect": "idempotent", "key_window": None}


@pytest.fixture
def done():
    return []


def pager(once, done, *, gives_key=False, **options):
    @once.task(bind=True, **options)
    def fetch(self, page, size=10):
        done.append((page, size))
        if gives_key:
            assert current_operation().idempotency_key
        match self.request.retries:
            case 0:
                raise self.retry(args=[page + 1])
            case 1:
                raise self.retry(kwargs={"size": 20})
            case 2:
                raise self.retry()
        return page

    return fetch


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("options", [FOR_EVER, {"effect": "transactional"}])
def test_each_retry_of_a_keyless_repeatable_call_starts_from_the_one_before(
    once, done, options, is_eager
):
    fetch = pager(once, done, **options)
    result = fetch.apply([1]) if is_eager else fetch.delay(1)
    drain()
    assert (result.get(timeout=30), done) == (2, [(1, 10), (2, 10), (2, 20), (2, 20)])


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({**FOR_EVER, "key": "fetch:{size}"}, {}),
        (FOR_EVER, {"operation_key": "given"}),
        ({**FOR_EVER, "concurrency_key": "page:{page}"}, {}),
        ({**FOR_EVER, "reconcile": lambda: None}, {}),
        ({**FOR_EVER, "gives_key": True}, {}),
        ({"effect": "idempotent"}, {}),
        ({"effect": "steps"}, {}),
    ],
)
def test_other_arguments_never_run_under_what_stands_for_the_first(once, done, options, headers):
    pager(once, done, **options).apply_async([1], headers=headers)
    [operation] = drain()
    assert set(done) == {(1, 10)}
    assert f"{KeyConflict.__name__}: retry() cannot change page" in operation.error
