import pytest

"""A result that cannot be stored at once is stored later, and no failure is reported meanwhile."""


@pytest.mark.parametrize("command", [b"EVAL", b"GET"])
def test_success_is_not_called_a_failure_when_the_backend_drops_it(sandbox, command):
    shop = sandbox.load("apps.shop")
    backend = sandbox.proxy(sandbox.redis_url)
    sandbox.worker("apps.shop", env={"CELERY_RESULT_BACKEND": backend.url})
    if command == b"GET":  # Celery stores it then, and retries the write but not the read before it
        shop.app.backend.store_result("order-7", None, "PROGRESS")
    trap = backend.swallow_request(command, b"celery-task-meta-")

    result = shop.charge.apply_async((7,), task_id="order-7", link_error=shop.on_error.s())

    assert result.get(timeout=60) == {"order": 7, "cents": 100}
    assert trap.sprung.is_set()
    assert shop.ledger.counts() == {"charge:7": 1}
